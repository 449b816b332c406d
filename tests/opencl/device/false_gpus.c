/* An OpenCL layer that disguises the real driver's devices, and adds a platform that is broken.
 * $DISGUISES has one name for each of the first devices, with a semicolon after it. Such a device claims to
 * be a GPU, and a word in its name gives it a fault: "old", "mute", "closed", "unbuildable", "crashing"
 * or "idle". */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Places in the loader's dispatch table. */
enum { GET_PLATFORMS = 0, PLATFORM_INFO = 1, GET_DEVICES = 2, DEVICE_INFO = 3, CREATE_CONTEXT = 4 };
enum { BUILD_PROGRAM = 30, ENQUEUE_KERNEL = 59 };
enum { NOT_AVAILABLE = -2, OUT_OF_RESOURCES = -5, INVALID_BUILD_OPTIONS = -43 };
enum { TYPE = 0x1000, LOCAL_MEMORY = 0x1023, NAME = 0x102B, LANGUAGE = 0x103D, LAYER_API_VERSION = 0x4240 };

static void *const *driver;
static void *layer[256], *broken[256], *opened;
#define REAL(place, function) ((__typeof__(&function))driver[place])

static int answer(const void *given, size_t length, size_t size, void *value, size_t *needed) {
    if (value) memcpy(value, given, length < size ? length : size);
    if (needed) *needed = length;
    return 0;
}

static int platforms(unsigned room, void **found, unsigned *count) {
    int added = getenv("BROKEN_PLATFORM") != NULL;
    if (added && found) *found++ = broken, room--;
    int status = REAL(GET_PLATFORMS, platforms)(room, found, count);
    if (count) *count += added;
    return status;
}

static int platform_info(void *platform, unsigned name, size_t size, void *value, size_t *needed) {
    if (platform == broken) return answer("Broken", sizeof "Broken", size, value, needed);
    return REAL(PLATFORM_INFO, platform_info)(platform, name, size, value, needed);
}

static int devices(void *platform, unsigned long long type, unsigned room, void **found, unsigned *count) {
    if (platform == broken) return OUT_OF_RESOURCES;
    return REAL(GET_DEVICES, devices)(platform, type, room, found, count);
}

/* Writes the device's false name, or an empty one. */
static void disguise(void *device, char name[static 100]) {
    void *platform, *all[8];
    unsigned count = 0;
    REAL(GET_PLATFORMS, platforms)(1, &platform, NULL);
    REAL(GET_DEVICES, devices)(platform, 0xFFFFFFFF, 8, all, &count);
    const char *start = getenv("DISGUISES"), *end;
    *name = 0;
    for (unsigned i = 0; i < count && (end = strchr(start, ';')); i++, start = end + 1)
        if (all[i] == device) snprintf(name, 100, "%.*s", (int)(end - start), start);
}

static int has(void *device, const char *fault) {
    char name[100];
    disguise(device, name);
    return strstr(name, fault) != NULL;
}

static int device_info(void *device, unsigned what, size_t size, void *value, size_t *needed) {
    char name[100];
    const unsigned long long gpu = 4, none = 0;
    disguise(device, name);
    if (*name && what == NAME) return answer(name, strlen(name) + 1, size, value, needed);
    if (*name && what == TYPE) return answer(&gpu, sizeof gpu, size, value, needed);
    /* PoCL miscompiles a barrier after the early return that a GPU's kernels have. */
    if (*name && what == LOCAL_MEMORY) return answer(&none, sizeof none, size, value, needed);
    if (what == LANGUAGE && has(device, "mute")) return OUT_OF_RESOURCES;
    if (what == LANGUAGE && has(device, "old"))
        return answer("OpenCL C 1.1 ", sizeof "OpenCL C 1.1 ", size, value, needed);
    return REAL(DEVICE_INFO, device_info)(device, what, size, value, needed);
}

static void *create_context(void *properties, unsigned count, void **all, void *notify, void *data, int *status) {
    if (!has(opened = all[0], "closed"))
        return REAL(CREATE_CONTEXT, create_context)(properties, count, all, notify, data, status);
    *status = NOT_AVAILABLE;
    return NULL;
}

static int build(void *program, unsigned count, void *all, char *options, void *notify, void *data) {
    if (has(opened, "crashing")) fputs("LLVM ERROR: cannot select\n", stderr), _Exit(70);
    if (!has(opened, "unbuildable"))
        return REAL(BUILD_PROGRAM, build)(program, count, all, options, notify, data);
    fprintf(stderr, "%s/lib/gfx.bc is missing; set by %s\n", getenv("HOME"), getenv("GOSSIP"));
    return INVALID_BUILD_OPTIONS;
}

static int launch(void *queue, void *kernel, unsigned rank, void *offset, void *global, void *local,
                  unsigned waits, void *events, void *event) {
    if (has(opened, "idle")) return 0;
    return REAL(ENQUEUE_KERNEL, launch)(queue, kernel, rank, offset, global, local, waits, events, event);
}

int clGetLayerInfo(unsigned name, size_t size, void *value, size_t *needed) {
    const unsigned version = 100;
    return name == LAYER_API_VERSION ? answer(&version, sizeof version, size, value, needed) : -30;
}

int clInitLayer(unsigned count, void *const *target, unsigned *own_count, void *const **own) {
    driver = target;
    memcpy(layer, target, count * sizeof *layer);
    layer[GET_PLATFORMS] = platforms;
    layer[PLATFORM_INFO] = platform_info;
    layer[GET_DEVICES] = devices;
    layer[DEVICE_INFO] = device_info;
    layer[CREATE_CONTEXT] = create_context;
    layer[BUILD_PROGRAM] = build;
    layer[ENQUEUE_KERNEL] = launch;
    *own_count = count;
    *own = layer;
    return 0;
}

int clInitLayerWithProperties(unsigned count, void *const *target, unsigned *own_count, void *const **own) {
    return clInitLayer(count, target, own_count, own);
}

int clDeinitLayer(void) { return 0; }
