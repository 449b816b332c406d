/* A library to preload, for kernels that export no dma-bufs. It passes off a memfd named "dma-buf" as one.
 * Such a file's mappings are accessible only between the start and the end of DMA_BUF_IOCTL_SYNC, and
 * only in the direction that it names. Its mode stands for its fences: the sticky bit for a device that is
 * writing it, and the set-user-id bit for one that is reading it. */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DMA_BUF_MAGIC = 0x444D4142, IOCTL_SYNC = 0x40086200, SYNC_WRITE = 2, SYNC_END = 4 };

static struct mapping { void *address; size_t size; ino_t file; } mappings[1024];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
#define EACH(mapping) for (struct mapping *mapping = mappings; mapping < mappings + 1024; mapping++)

/* Its inode, or 0 for any other file. */
static ino_t stand_in(int descriptor) {
    char link[64], name[64] = "";
    struct stat file;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (descriptor < 0 || readlink(link, name, sizeof name - 1) < 0 || fstat(descriptor, &file)) return 0;
    return strcmp(name, "/memfd:dma-buf (deleted)") ? 0 : file.st_ino;
}

int fstatfs(int descriptor, struct statfs *status) {
    int result = syscall(SYS_fstatfs, descriptor, status);
    if (!result && stand_in(descriptor)) status->f_type = DMA_BUF_MAGIC;
    return result;
}

void *mmap(void *wanted, size_t size, int protection, int flags, int descriptor, off_t offset) {
    ino_t file = stand_in(descriptor);
    void *address = (void *)syscall(SYS_mmap, wanted, size, protection, flags, descriptor, offset);
    if (!file || address == MAP_FAILED) return address;
    mprotect(address, size, PROT_NONE);
    pthread_mutex_lock(&lock);
    EACH(mapping) if (!mapping->address) {
        *mapping = (struct mapping){address, size, file};
        break;
    }
    pthread_mutex_unlock(&lock);
    return address;
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

int munmap(void *address, size_t size) {
    EACH(mapping) if (mapping->address == address) {
        pthread_mutex_lock(&lock);
        *mapping = (struct mapping){0};
        pthread_mutex_unlock(&lock);
    }
    return syscall(SYS_munmap, address, size);
}

int ioctl(int descriptor, unsigned long request, unsigned long long *flags) {
    ino_t file = request == IOCTL_SYNC ? stand_in(descriptor) : 0;
    if (!file) return syscall(SYS_ioctl, descriptor, request, flags);
    int protection = *flags & SYNC_END ? PROT_NONE : *flags & SYNC_WRITE ? PROT_READ | PROT_WRITE : PROT_READ;
    pthread_mutex_lock(&lock);
    EACH(mapping) if (mapping->file == file) mprotect(mapping->address, mapping->size, protection);
    pthread_mutex_unlock(&lock);
    return 0;
}

int poll(struct pollfd *polled, nfds_t count, int milliseconds) {
    struct timespec time = {milliseconds / 1000, milliseconds % 1000 * 1000000}, *limit = milliseconds < 0 ? NULL : &time;
    struct stat file;
    int fences = count == 1 && polled->events & POLLOUT ? S_ISVTX | S_ISUID : S_ISVTX;
    int is_fenced = count == 1 && stand_in(polled->fd) && !fstat(polled->fd, &file) && file.st_mode & fences;
    return ppoll(polled, is_fenced ? 0 : count, limit, NULL);
}
