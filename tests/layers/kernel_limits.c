/* An OpenCL layer that gives kernels the limits that small GPUs' drivers do. Each limit is the number in a
 * file of $LIMITS, and holds while that file exists. Each program made from source adds a byte to "builds". */
#include "layer.h"

enum { CREATE_PROGRAM_WITH_SOURCE = 26, CREATE_KERNELS = 35 };
enum { OUT_OF_RESOURCES = -5, BUILD_FAILURE = -11, INVALID_WORK_GROUP_SIZE = -54 };
enum { DEVICE_MAX_PARAMETER_SIZE = 0x1017, KERNEL_WORK_GROUP_SIZE = 0x11B0, KERNEL_LOCAL_MEM_SIZE = 0x11B2 };

static FILE *open_file(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("LIMITS"), name);
    return fopen(path, mode);
}

static size_t limit(const char *name, size_t otherwise) {
    FILE *file = open_file(name, "r");
    if (file && (fscanf(file, "%zu", &otherwise) != 1 || fclose(file))) abort();
    return otherwise;
}

static int happens_once(const char *name) {
    if (!limit(name, 0)) return 0;
    FILE *file = open_file(name, "w");
    fputc('0', file);
    fclose(file);
    return 1;
}

static int device_info(void *device, unsigned name, size_t size, size_t *value, size_t *needed) {
    int status = REAL(GET_DEVICE_INFO, device_info)(device, name, size, value, needed);
    if (!status && value && name == DEVICE_MAX_PARAMETER_SIZE) *value = limit("argument bytes", *value);
    return status;
}

static void *create_program(void *context, unsigned count, void *strings, void *lengths, int *status) {
    FILE *builds = open_file("builds", "a");
    fputc('.', builds);
    fclose(builds);
    return REAL(CREATE_PROGRAM_WITH_SOURCE, create_program)(context, count, strings, lengths, status);
}

static int build(void *program, unsigned count, void *devices, char *options, void *notify, void *data) {
    if (!limit("working compilers", 1)) return BUILD_FAILURE;
    if (happens_once("compiler exits")) _Exit(1);
    return REAL(BUILD_PROGRAM, build)(program, count, devices, options, notify, data);
}

static int group_info(void *kernel, void *device, unsigned name, size_t size, size_t *value, size_t *needed) {
    int status = REAL(GET_WORK_GROUP_INFO, group_info)(kernel, device, name, size, value, needed);
    if (!status && value && name == KERNEL_WORK_GROUP_SIZE) *value = limit("reported items", *value);
    if (!status && value && name == KERNEL_LOCAL_MEM_SIZE && *value) *value += limit("added local bytes", 0);
    return status;
}

/* Mesa's driver for Adreno ends the process here, if a kernel with a barrier has too few waves. */
static void check_local_memory(void *kernel) {
    size_t used = 0;
    REAL(GET_WORK_GROUP_INFO, group_info)(kernel, NULL, KERNEL_LOCAL_MEM_SIZE, sizeof used, &used, NULL);
    if (used > limit("fatal local bytes", used)) exit(1);
}

static void *create_kernel(void *program, char *name, int *status) {
    void *kernel = REAL(CREATE_KERNEL, create_kernel)(program, name, status);
    if (kernel) check_local_memory(kernel);
    return kernel;
}

static int create_kernels(void *program, unsigned room, void **kernels, unsigned *count) {
    int status = REAL(CREATE_KERNELS, create_kernels)(program, room, kernels, count);
    if (!status && kernels && room) check_local_memory(kernels[0]);
    return status;
}

static int launch(void *queue, void *kernel, unsigned rank, void *offset, void *global, size_t *local,
                  unsigned waits, void *events, void *event) {
    if (*local > limit("reported items", *local)) return INVALID_WORK_GROUP_SIZE;
    if (*local > limit("unreported items", *local) || happens_once("launch fails")) return OUT_OF_RESOURCES;
    return REAL(ENQUEUE_KERNEL, launch)(queue, kernel, rank, offset, global, local, waits, events, event);
}

static void install(void) {
    REPLACE(GET_DEVICE_INFO, device_info);
    REPLACE(CREATE_PROGRAM_WITH_SOURCE, create_program);
    REPLACE(BUILD_PROGRAM, build);
    REPLACE(GET_WORK_GROUP_INFO, group_info);
    REPLACE(CREATE_KERNEL, create_kernel);
    REPLACE(CREATE_KERNELS, create_kernels);
    REPLACE(ENQUEUE_KERNEL, launch);
}
