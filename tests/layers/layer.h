/* The frame of an OpenCL layer, which the ICD loader puts between a program and the real driver.
 * A layer includes this and defines `install`, which calls REPLACE for each function that it changes.
 * It needs no OpenCL headers: a handle is a `void *`, and flags are `unsigned long long`. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Places in the loader's dispatch table. */
enum {
    GET_PLATFORM_INFO = 1, GET_DEVICE_INFO = 3, CREATE_BUFFER = 14, RELEASE_MEMORY = 18, GET_MEMORY_INFO = 20,
    BUILD_PROGRAM = 30, GET_BUILD_INFO = 33, CREATE_KERNEL = 34, SET_ARGUMENT = 38, GET_WORK_GROUP_INFO = 40,
    EVENT_TIME = 45, FINISH = 47, READ_BUFFER = 48, WRITE_BUFFER = 49, COPY_BUFFER = 50, MAP_BUFFER = 56,
    ENQUEUE_KERNEL = 59, CREATE_SUB_BUFFER = 82, SET_DESTRUCTOR = 83, FILL_BUFFER = 102,
    GET_EXTENSION_FUNCTION = 107, CREATE_BUFFER_WITH_PROPERTIES = 146,
};
enum { INVALID_VALUE = -30, LAYER_API_VERSION = 0x4240 };

static void *const *driver;
static void *layer[256];
static void install(void);

#define REPLACE(place, function) (layer[place] = function)
/* The driver's function at that place, which has the type of the layer's. */
#define REAL(place, function) ((__typeof__(&function))driver[place])

/* Answers a query with these bytes, as each clGet...Info does. */
static int answer(const void *bytes, size_t count, size_t size, void *value, size_t *needed) {
    if (value && size < count) return INVALID_VALUE;
    if (value) memcpy(value, bytes, count);
    if (needed) *needed = count;
    return 0;
}

int clGetLayerInfo(unsigned name, size_t size, void *value, size_t *needed) {
    unsigned version = 100;
    return name == LAYER_API_VERSION ? answer(&version, sizeof version, size, value, needed) : INVALID_VALUE;
}

int clInitLayer(unsigned count, void *const *target, unsigned *own_count, void *const **own) {
    driver = target;
    memcpy(layer, target, count * sizeof *layer);
    install();
    *own_count = count;
    *own = layer;
    return 0;
}

int clInitLayerWithProperties(unsigned count, void *const *target, unsigned *own_count, void *const **own) {
    return clInitLayer(count, target, own_count, own);
}

int clDeinitLayer(void) { return 0; }
