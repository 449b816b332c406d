/* An OpenCL layer that makes a device say it has memory of its own, as a discrete GPU does.
 * Each marker that is enqueued adds a byte to the file $MARKERS, if that is set. */
#include "layer.h"

enum { ENQUEUE_MARKER = 105, DEVICE_HOST_UNIFIED_MEMORY = 0x1035 };

static int device_info(void *device, unsigned name, size_t size, void *value, size_t *needed) {
    unsigned no = 0;
    if (name == DEVICE_HOST_UNIFIED_MEMORY) return answer(&no, sizeof no, size, value, needed);
    return REAL(GET_DEVICE_INFO, device_info)(device, name, size, value, needed);
}

static int enqueue_marker(void *queue, unsigned count, void *waits, void *event) {
    FILE *markers = getenv("MARKERS") ? fopen(getenv("MARKERS"), "a") : NULL;
    if (markers && (fputc('.', markers) == EOF || fclose(markers))) abort();
    return REAL(ENQUEUE_MARKER, enqueue_marker)(queue, count, waits, event);
}

static void install(void) {
    REPLACE(GET_DEVICE_INFO, device_info);
    REPLACE(ENQUEUE_MARKER, enqueue_marker);
}
