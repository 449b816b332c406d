/* An OpenCL layer that imports memory as the extensions' text says. It ends a process that breaks their rules.
 * $DRIVER chooses whose driver it stands for:
 *   arm     copies USE_HOST_PTR memory, and has cl_arm_import_memory (revision 5) for host memory and dma-bufs
 *   intel   copies it unless its address and size are multiples of 64, and has cl_khr_external_memory
 *   broken  is `arm`, but its imports are new memory
 * The real driver must use USE_HOST_PTR memory in place, as PoCL does. */
#include "layer.h"
#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef unsigned long long flags_t;
enum { READ_ONLY = 4, USE_HOST_PTR = 8, COPY_HOST_PTR = 32, CACHE_LINE = 64 };
enum { INVALID_OPERATION = -59, INVALID_PROPERTY = -64 };
enum { DEVICE_EXTENSIONS = 0x1030, IMPORT_HANDLE_TYPES = 0x204F, HANDLE_DMA_BUF = 0x2067 };
enum { IMPORT_TYPE_ARM = 0x40B2, IMPORT_TYPE_HOST_ARM = 0x40B3, IMPORT_TYPE_DMA_BUF_ARM = 0x40B4 };

static struct import {
    void *buffer;
    char *memory;
    size_t size;
    int is_mapped_here, descriptor, is_acquired;
    char *device_view, *as_acquired; /* An external buffer agrees with its dma-buf only through acquire and release. */
} imports[256];
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
#define EACH(name) for (struct import *name = imports; name < imports + 256; name++)

static int is(const char *name) { return !strcmp(getenv("DRIVER"), name); }

static void require(int condition, const char *rule) {
    if (condition) return;
    fprintf(stderr, "importing_driver: %s\n", rule);
    abort();
}

static void *refuse(int *status, int code) {
    if (status) *status = code;
    return NULL;
}

static struct import *find(void *buffer) {
    EACH(import) if (import->buffer == buffer) return import;
    return NULL;
}

static int device_info(void *device, unsigned name, size_t size, void *value, size_t *needed) {
    unsigned type = HANDLE_DMA_BUF;
    if (name == IMPORT_HANDLE_TYPES && is("intel")) return answer(&type, sizeof type, size, value, needed);
    if (name != DEVICE_EXTENSIONS) return REAL(GET_DEVICE_INFO, device_info)(device, name, size, value, needed);
    char names[8192];
    int status = REAL(GET_DEVICE_INFO, device_info)(device, name, sizeof names / 2, names, NULL);
    if (status) return status;
    strcat(names, is("intel") ? " cl_khr_external_memory"
                              : " cl_arm_import_memory cl_arm_import_memory_host cl_arm_import_memory_dma_buf");
    return answer(names, strlen(names) + 1, size, value, needed);
}

static void *create_buffer(void *context, flags_t flags, size_t size, void *host, int *status) {
    int is_in_place = is("intel") && ((uintptr_t)host | size) % CACHE_LINE == 0;
    if (flags & USE_HOST_PTR && !is_in_place) flags ^= USE_HOST_PTR | COPY_HOST_PTR;
    return REAL(CREATE_BUFFER, create_buffer)(context, flags, size, host, status);
}

static void forget(void *buffer, struct import *import) {
    pthread_mutex_lock(&lock);
    require(!import->is_acquired, "a buffer was freed while it was acquired");
    if (import->is_mapped_here) munmap(import->memory, import->size);
    if (import->descriptor) require(!close(import->descriptor), "the driver's descriptor was closed");
    free(import->device_view);
    free(import->as_acquired);
    *import = (struct import){0};
    pthread_mutex_unlock(&lock);
}

static void *add(void *context, flags_t flags, struct import import, int *status) {
    void *memory = import.device_view ? import.device_view : import.memory;
    import.buffer = REAL(CREATE_BUFFER, create_buffer)(context, flags | USE_HOST_PTR, import.size, memory, status);
    pthread_mutex_lock(&lock);
    struct import *slot = find(NULL);
    require(import.buffer && slot, "too many imports are alive");
    *slot = import;
    pthread_mutex_unlock(&lock);
    ((int (*)(void *, void *, void *))driver[SET_DESTRUCTOR])(import.buffer, forget, slot);
    return import.buffer;
}

/* By the system call, since a device's view is not subject to `dma_buf_exporter.c`. */
static struct import mapped(int descriptor, flags_t flags, size_t size) {
    struct stat file;
    require(!fstat(descriptor, &file) && size <= file.st_size, "an import is larger than its dma-buf");
    int protection = flags & READ_ONLY ? PROT_READ : PROT_READ | PROT_WRITE;
    char *memory = (char *)syscall(SYS_mmap, NULL, size, protection, MAP_SHARED, descriptor, 0L);
    require(memory != MAP_FAILED, "a read-only dma-buf was imported for writing");
    return (struct import){.memory = memory, .size = size, .is_mapped_here = 1};
}

static void *import_arm(void *context, flags_t flags, intptr_t *properties, char *memory, size_t size, int *status) {
    int is_dma_buf = 0;
    for (; properties && *properties; properties += 2) {
        is_dma_buf = properties[1] == IMPORT_TYPE_DMA_BUF_ARM;
        if (properties[0] != IMPORT_TYPE_ARM || !(is_dma_buf || properties[1] == IMPORT_TYPE_HOST_ARM))
            return refuse(status, INVALID_PROPERTY);
    }
    if (is("broken")) return add(context, flags, (struct import){.size = size, .device_view = calloc(size, 1)}, status);
    if (is_dma_buf) return add(context, flags, mapped(*(int *)memory, flags, size), status);
    uintptr_t start = (uintptr_t)memory, page = getpagesize();
    require((start | size) % CACHE_LINE == 0, "an import shares a cache line with other memory");
    EACH(other) {
        uintptr_t first = (uintptr_t)other->memory;
        int shares_a_page = first / page <= (start + size - 1) / page && start / page <= (first + other->size - 1) / page;
        if (other->buffer && shares_a_page && (start | first) % page) return refuse(status, INVALID_OPERATION);
    }
    return add(context, flags, (struct import){.memory = memory, .size = size}, status);
}

static void *import_khr(void *context, flags_t *properties, flags_t flags, size_t size, void *host, int *status) {
    if (!is("intel") || properties[0] != HANDLE_DMA_BUF || properties[2]) return refuse(status, INVALID_PROPERTY);
    if (host || flags & (USE_HOST_PTR | COPY_HOST_PTR)) return refuse(status, INVALID_VALUE);
    struct import import = mapped(properties[1], flags, size);
    import.descriptor = properties[1];
    import.device_view = memset(aligned_alloc(getpagesize(), size), 0xEE, size);
    import.as_acquired = malloc(size);
    return add(context, flags, import, status);
}

static int acquire(void *queue, unsigned count, void **buffers, unsigned waits, void *events, void *event) {
    for (; count--; buffers++) {
        struct import *import = find(*buffers);
        require(import && !import->is_acquired, "a buffer was acquired twice, or is not external");
        memcpy(import->device_view, memcpy(import->as_acquired, import->memory, import->size), import->size);
        import->is_acquired = 1;
    }
    return 0;
}

static int release(void *queue, unsigned count, void **buffers, unsigned waits, void *events, void *event) {
    for (; count--; buffers++) {
        struct import *import = find(*buffers);
        require(import && import->is_acquired, "a buffer was released that was not acquired");
        for (size_t i = 0; i < import->size; i++)
            if (import->device_view[i] != import->as_acquired[i]) import->memory[i] = import->device_view[i];
        memset(import->device_view, 0xEE, import->size);
        import->is_acquired = 0;
    }
    return 0;
}

static void *extension_function(void *platform, const char *name) {
    if (!is("intel") && !strcmp(name, "clImportMemoryARM")) return import_arm;
    if (is("intel") && !strcmp(name, "clEnqueueAcquireExternalMemObjectsKHR")) return acquire;
    if (is("intel") && !strcmp(name, "clEnqueueReleaseExternalMemObjectsKHR")) return release;
    return REAL(GET_EXTENSION_FUNCTION, extension_function)(platform, name);
}

/* Arm's imports are for kernels only. */
static int is_barred(void *buffer) { return !is("intel") && find(buffer); }

#define TRANSFER(name, place)                                                                                  \
    static int name(void *queue, void *buffer, unsigned blocks, size_t offset, size_t size, void *host,        \
                    unsigned waits, void *events, void *event) {                                               \
        if (is_barred(buffer)) return INVALID_OPERATION;                                                       \
        return REAL(place, name)(queue, buffer, blocks, offset, size, host, waits, events, event);             \
    }
TRANSFER(read_buffer, READ_BUFFER)
TRANSFER(write_buffer, WRITE_BUFFER)

static int copy_buffer(void *queue, void *source, void *target, size_t from, size_t to, size_t size,
                       unsigned waits, void *events, void *event) {
    if (is_barred(source) || is_barred(target)) return INVALID_OPERATION;
    return REAL(COPY_BUFFER, copy_buffer)(queue, source, target, from, to, size, waits, events, event);
}

static void *map_buffer(void *queue, void *buffer, unsigned blocks, flags_t flags, size_t offset, size_t size,
                        unsigned waits, void *events, void *event, int *status) {
    if (is_barred(buffer)) return refuse(status, INVALID_OPERATION);
    return REAL(MAP_BUFFER, map_buffer)(queue, buffer, blocks, flags, offset, size, waits, events, event, status);
}

static void *sub_buffer(void *buffer, flags_t flags, unsigned type, void *region, int *status) {
    if (is_barred(buffer)) return refuse(status, INVALID_OPERATION);
    return REAL(CREATE_SUB_BUFFER, sub_buffer)(buffer, flags, type, region, status);
}

static void install(void) {
    REPLACE(GET_DEVICE_INFO, device_info);
    REPLACE(CREATE_BUFFER, create_buffer);
    REPLACE(CREATE_BUFFER_WITH_PROPERTIES, import_khr);
    REPLACE(GET_EXTENSION_FUNCTION, extension_function);
    REPLACE(READ_BUFFER, read_buffer);
    REPLACE(WRITE_BUFFER, write_buffer);
    REPLACE(COPY_BUFFER, copy_buffer);
    REPLACE(MAP_BUFFER, map_buffer);
    REPLACE(CREATE_SUB_BUFFER, sub_buffer);
}
