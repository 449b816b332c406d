/* An OpenCL layer that makes the real driver fail on request: a call fails while a file named after the
 * fault exists in $FAULTS. A "hang" makes clFinish wait.
 * It also hides cl_khr_fp16 and cl_khr_fp64, as a small GPU would. */
#include "layer.h"
#include <unistd.h>

enum { ALLOCATION_FAILURE = -4, OUT_OF_RESOURCES = -5, NO_TIME = -7, BUILD_FAILURE = -11, INVALID_QUEUE = -36 };
enum { DEVICE_EXTENSIONS = 0x1030, DEVICE_PLATFORM = 0x1031, QUEUE_DEVICE = 0x1091, ALL_TYPES = 0xF };
enum { GET_DEVICES = 2, GET_QUEUE_INFO = 12 };

static int failing(const char *fault) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), fault);
    return access(path, F_OK) == 0;
}

static int device_info(void *device, unsigned name, size_t size, char *value, size_t *needed) {
    int status = REAL(GET_DEVICE_INFO, device_info)(device, name, size, value, needed);
    if (!status && value && name == DEVICE_EXTENSIONS)
        for (char *found; (found = strstr(value, "cl_khr_fp"));) memset(found, ' ', strlen("cl_khr_fp64"));
    return status;
}

static void *create_buffer(void *context, unsigned long long flags, size_t size, void *host, int *status) {
    if (!failing("allocation")) return REAL(CREATE_BUFFER, create_buffer)(context, flags, size, host, status);
    *status = ALLOCATION_FAILURE;
    return NULL;
}

static int build(void *program, unsigned count, void *devices, char *options, void *notify, void *data) {
    if (failing("compile")) return BUILD_FAILURE;
    return REAL(BUILD_PROGRAM, build)(program, count, devices, options, notify, data);
}

static int launch(void *queue, void *kernel, unsigned rank, void *offset, void *global, void *local,
                  unsigned waits, void *events, void *event) {
    if (failing("launch") || failing("lost")) return OUT_OF_RESOURCES;
    return REAL(ENQUEUE_KERNEL, launch)(queue, kernel, rank, offset, global, local, waits, events, event);
}

static int event_time(void *event, unsigned name, size_t size, void *value, size_t *needed) {
    return failing("clock") ? NO_TIME : REAL(EVENT_TIME, event_time)(event, name, size, value, needed);
}

/* Whether the fault is there for all devices, or as "FAULT1" for the queue's, if that is the second. */
static int failing_on(const char *fault, void *queue) {
    int (*queue_info)(void *, unsigned, size_t, void *, size_t *) = driver[GET_QUEUE_INFO];
    int (*list)(void *, unsigned long long, unsigned, void **, unsigned *) = driver[GET_DEVICES];
    void *device, *platform, *all[2] = {0};
    char name[64];
    queue_info(queue, QUEUE_DEVICE, sizeof device, &device, NULL);
    REAL(GET_DEVICE_INFO, device_info)(device, DEVICE_PLATFORM, sizeof platform, &platform, NULL);
    list(platform, ALL_TYPES, 2, all, NULL);
    snprintf(name, sizeof name, "%s1", fault);
    return failing(fault) || (device == all[1] && failing(name));
}

static int finish(void *queue) {
    int status = REAL(FINISH, finish)(queue);
    while (failing_on("hang", queue)) usleep(10000);
    return failing_on("lost", queue) ? INVALID_QUEUE : status;
}

static void install(void) {
    REPLACE(GET_DEVICE_INFO, device_info);
    REPLACE(CREATE_BUFFER, create_buffer);
    REPLACE(BUILD_PROGRAM, build);
    REPLACE(ENQUEUE_KERNEL, launch);
    REPLACE(EVENT_TIME, event_time);
    REPLACE(FINISH, finish);
}
