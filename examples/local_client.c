/* A client of clinfer's local socket that needs only libc. docs/protocol.md describes the frames.
 *
 * It imports one page as a network's input and another as its output, both float32 vectors of one
 * length, runs the network, and prints the output.
 *
 *     cc -o local_client local_client.c
 *     ./local_client SOCKET NETWORK INPUT OUTPUT VALUE...
 *
 * The few protobuf fields are written by hand. A larger program would use protobuf-c or nanopb.
 */
#define _GNU_SOURCE
#include <endian.h>
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { AUTHENTICATE = 1, IMPORT_INPUTS, IMPORT_OUTPUTS, CLEAR_IMPORTED, ENQUEUE_WORKLOAD };
enum { FLOAT32 = 1, PAGE = 4096, NO_DESCRIPTOR = -1 };

typedef struct {
    size_t size;
    uint8_t bytes[4096];
} Message;

static void append(Message *message, const void *bytes, size_t size) {
    if (size > sizeof message->bytes - message->size) errx(1, "a message is too long");
    memcpy(message->bytes + message->size, bytes, size);
    message->size += size;
}

static void append_varint(Message *message, uint64_t value) {
    for (; value > 0x7f; value >>= 7) append(message, &(uint8_t){value | 0x80}, 1);
    append(message, &(uint8_t){value}, 1);
}

static void put_number(Message *message, int field, uint64_t value) {
    append_varint(message, field << 3);
    append_varint(message, value);
}

static void put_bytes(Message *message, int field, const void *bytes, size_t size) {
    append_varint(message, field << 3 | 2);
    append_varint(message, size);
    append(message, bytes, size);
}

static void put_text(Message *message, int field, const char *text) {
    put_bytes(message, field, text, strlen(text));
}

static uint64_t take_varint(const uint8_t **at) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
        value |= (uint64_t)(**at & 0x7f) << shift;
        if (*(*at)++ < 0x80) return value;
    }
}

/* The first string or message with that field number. Replies hold only those, and varints. */
static Message get_bytes(Message message, unsigned field) {
    Message found = {0};
    for (const uint8_t *at = message.bytes; at < message.bytes + message.size;) {
        uint64_t key = take_varint(&at), length = take_varint(&at);
        if (key == (field << 3 | 2)) {
            append(&found, at, length);
            break;
        }
        if ((key & 7) == 2) at += length;
    }
    return found;
}

static void receive(int server, void *bytes, size_t size) {
    if (size && recv(server, bytes, size, MSG_WAITALL) != (ssize_t)size) errx(1, "the server hung up");
}

/* Sends one frame, and returns the body of its reply. */
static Message call(int server, uint32_t method, Message *request, int descriptor) {
    uint32_t header[2] = {htole32(request->size), htole32(method)};
    struct iovec parts[] = {{header, sizeof header}, {request->bytes, request->size}};
    struct msghdr frame = {.msg_iov = parts, .msg_iovlen = 2};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof descriptor)] = {0};
    if (descriptor != NO_DESCRIPTOR) {
        frame.msg_control = control;
        frame.msg_controllen = sizeof control;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&frame);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(sizeof descriptor);
        memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    }
    if (sendmsg(server, &frame, MSG_NOSIGNAL) < 0) err(1, "sendmsg");

    receive(server, header, sizeof header);
    Message reply = {.size = le32toh(header[0])};
    if (reply.size > sizeof reply.bytes) errx(1, "a reply is too long");
    receive(server, reply.bytes, reply.size);
    if (header[1]) {
        Message text = get_bytes(reply, 2); /* Error.message */
        errx(1, "status %u: %.*s", le32toh(header[1]), (int)text.size, text.bytes);
    }
    return reply;
}

static int connect_to(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(server, (struct sockaddr *)&address, sizeof address)) err(1, "%s", path);
    char greeting[24];
    receive(server, greeting, sizeof greeting);
    if (memcmp(greeting, "clinfer1", 8)) errx(1, "%s is not clinfer's socket", path);
    const char *token = getenv("CLINFER_TOKEN");
    if (token) {
        Message request = {0};
        append(&request, token, strlen(token));
        call(server, AUTHENTICATE, &request, NO_DESCRIPTOR);
    }
    return server;
}

/* Returns the import's id. */
static Message import(int server, uint32_t method, const char *network, const char *name, int count,
                      int memfd, int offset) {
    Message tensor = {0}, request = {0}; /* SharedTensor, ImportRequest */
    put_text(&tensor, 1, name);
    put_number(&tensor, 2, FLOAT32);
    put_number(&tensor, 3, count);
    put_number(&tensor, 4, offset);
    put_number(&tensor, 5, 0); /* the frame's first descriptor */
    put_text(&request, 1, network);
    put_bytes(&request, 2, tensor.bytes, tensor.size);
    Message entry = get_bytes(call(server, method, &request, memfd), 1); /* ImportResponse.imports */
    return get_bytes(get_bytes(entry, 2), 1);                            /* its value's id */
}

int main(int argc, char **argv) {
    int count = argc - 5;
    if (count < 1 || count > PAGE / 4) errx(2, "usage: SOCKET NETWORK INPUT OUTPUT VALUE...");
    const char *network = argv[2], *input_name = argv[3], *output_name = argv[4];
    int server = connect_to(argv[1]);

    int memfd = memfd_create("tensors", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (ftruncate(memfd, 2 * PAGE) || fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK)) err(1, "memfd");
    float *input = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
    if (input == MAP_FAILED) err(1, "mmap");
    float *output = input + PAGE / 4;
    Message input_id = import(server, IMPORT_INPUTS, network, input_name, count, memfd, 0);
    Message output_id = import(server, IMPORT_OUTPUTS, network, output_name, count, memfd, PAGE);

    Message tensor = {0}, entry = {0}, workload = {0}; /* Tensor, an entry of outputs, WorkloadRequest */
    put_text(&tensor, 1, input_name);
    put_bytes(&tensor, 5, input_id.bytes, input_id.size);
    put_text(&entry, 1, output_name);
    put_bytes(&entry, 2, output_id.bytes, output_id.size);
    put_text(&workload, 1, network);
    put_bytes(&workload, 2, tensor.bytes, tensor.size);
    put_bytes(&workload, 3, entry.bytes, entry.size);

    /* A real program repeats these three lines, with the same message. */
    for (int i = 0; i < count; i++) input[i] = strtof(argv[5 + i], NULL);
    call(server, ENQUEUE_WORKLOAD, &workload, NO_DESCRIPTOR);
    for (int i = 0; i < count; i++) printf("%g\n", output[i]);
    return 0; /* closing the socket releases the imports */
}
