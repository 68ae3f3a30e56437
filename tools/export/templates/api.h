/* The model NAME, exported by texelc. It needs libc alone, and opens the OpenCL driver at run time.
 *
 * Calls on one model must not overlap. Each returns a status, and NAME_message then says what went wrong.
 * No call aborts or prints, and a model stays usable after a call that failed. */
#ifndef NAME_H
#define NAME_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Inputs and outputs are numbered in the order of the ONNX model. Those of its state are left out. */
@COUNTS@

/* These are the types behind cl_command_queue, cl_context, cl_mem and cl_event. */
struct _cl_command_queue;
struct _cl_context;
struct _cl_mem;
struct _cl_event;
struct AHardwareBuffer;

typedef struct NAME_model NAME_model;
typedef struct NAME_state NAME_state;

typedef enum NAME_status {
  NAME_OK = 0,
  NAME_NO_DRIVER,    /* No OpenCL library or no device was found. */
  NAME_UNSUPPORTED,  /* The device lacks something that the model was compiled for. */
  NAME_BAD_WEIGHTS,  /* The weights cannot be read, or are not those of this code. */
  NAME_BAD_ARGUMENT,
  NAME_OUT_OF_RANGE, /* A shape, or a size that the model computed, is not among those that it was compiled for. */
  NAME_NO_MEMORY,
  NAME_DRIVER_FAILED,
  NAME_BAD_INDEX,    /* An index or a position in the data is out of range. The message names the node. */
  NAME_OVERFLOW      /* A value is too large for fp16. The message names the node to keep in fp32. */
} NAME_status;

/* Some drivers can record a run's launches, and then repeat them with one call. */
enum { NAME_REPLAY_IF_FASTER = 0, NAME_REPLAY_ALWAYS, NAME_REPLAY_NEVER };

/* Start from all zeros. Only the weights are needed, as a path or as memory. */
typedef struct NAME_options {
  const char *weights_path;
  const void *weights; /* This must last as long as the model. */
  size_t weights_size;
  const char *cache_folder; /* The driver's binaries are kept here for the next start. It is created if need be. */
  const char *driver;       /* The OpenCL library. The default is the first in the usual places with a GPU. */
  const char *device;       /* Part of the name of a platform or a device. The default is the best GPU, or else a CPU. */
  struct _cl_command_queue *queue; /* Your own in-order queue, which then decides the device. */
  int replay;                      /* One of NAME_REPLAY_... */
  int max_queued; /* Unless this is 0, the device is given so many launches at a time, so that a screen can be drawn in
                   * between. NAME_run waits for each batch, and NAME_enqueue only submits it. Nothing is then replayed. */
} NAME_options;

typedef struct NAME_tensor {
  const char *name; /* In UTF-8. */
  const char *type; /* As numpy calls it, such as "float32". */
  int rank;
  int64_t shape[NAME_MAX_RANK]; /* A size that is not known yet is -1. */
  size_t bytes;                 /* What it takes in its layout, or 0 while a size is not known. */
  size_t image_width, image_height; /* In texels, if it was compiled as a texture. */
} NAME_tensor;

typedef struct NAME_input {
  const void *data;
  size_t bytes;
} NAME_input;

typedef struct NAME_output {
  void *data;
  size_t bytes;
} NAME_output;

/* Sets *model even if it fails, so that you can ask for the message. Destroy it in either case. */
NAME_status NAME_create(const NAME_options *options, NAME_model **model);
void NAME_destroy(NAME_model *model);
/* Describes how the last call failed. The text lasts until the next call. */
const char *NAME_message(const NAME_model *model);
/* Says why some launches use a fallback kernel on this device, which may be slower. The text is empty if none does. */
const char *NAME_warning(const NAME_model *model);
/* The model runs on this queue, and memory to bind belongs in this context. Neither is retained for you. */
struct _cl_command_queue *NAME_queue(const NAME_model *model);
struct _cl_context *NAME_context(const NAME_model *model);

/* An input with an open size needs this before a run. */
NAME_status NAME_set_shape(NAME_model *model, int input, int rank, const int64_t *shape);
NAME_status NAME_describe_input(NAME_model *model, int input, NAME_tensor *tensor);
/* Describes what the last run gave. If a shape was set since, it describes what the next run will give. */
NAME_status NAME_describe_output(NAME_model *model, int output, NAME_tensor *tensor);

/* For an input that takes a camera's frames, this turns places in the model's input into places in the frame, both in
 * pixels. `points` has `count` pairs of x and y, such as the two corners of each box. */
NAME_status NAME_to_frame(NAME_model *model, int input, float *points, size_t count);

/* Runs on host memory, and waits. Each array has an entry for every input or output, and `state` is NULL unless the
 * model has state. An entry without data stands for the memory that is bound there. An output that has neither stays
 * on the device, from where NAME_read_output fetches it: that is the way for one whose size depends on data. */
NAME_status NAME_run(NAME_model *model, NAME_state *state, const NAME_input *inputs, const NAME_output *outputs);
NAME_status NAME_read_output(NAME_model *model, int output, void *data, size_t bytes);

/* Binds a buffer, or an image for a port that was compiled as a texture. It is retained until NULL takes its place. */
NAME_status NAME_bind_input(NAME_model *model, int input, struct _cl_mem *memory);
NAME_status NAME_bind_output(NAME_model *model, int output, struct _cl_mem *memory);
/* These give the first bytes of a dma-buf or of Android's AHardwareBuffer as a buffer to bind. Nothing is copied.
 * Keep the descriptor or the AHardwareBuffer until you have unbound and released the buffer. */
NAME_status NAME_import_dma_buf(NAME_model *model, int fd, size_t bytes, struct _cl_mem **memory);
NAME_status NAME_import_hardware_buffer(NAME_model *model, struct AHardwareBuffer *buffer, size_t bytes,
                                        struct _cl_mem **memory);
void NAME_release_memory(NAME_model *model, struct _cl_mem *memory);
/* Starts a run on the bound memory after some events, and gives one in *done, which you release, unless that is NULL.
 * It waits only where a size or a branch depends on data. If the run goes wrong, a later call says so: call NAME_wait
 * before you use the outputs. After a run with state, any call on the model first waits for that run. */
NAME_status NAME_enqueue(NAME_model *model, NAME_state *state, unsigned count, struct _cl_event *const *wait_for,
                         struct _cl_event **done);
/* Waits for all runs so far, and returns NAME_BAD_INDEX or NAME_OVERFLOW if one went wrong. */
NAME_status NAME_wait(NAME_model *model);

/* A state holds caches and recurrent values on the device. Destroy it before its model. */
NAME_status NAME_create_state(NAME_model *model, NAME_state **state);
void NAME_destroy_state(NAME_state *state);
NAME_status NAME_reset_state(NAME_state *state);
/* Keeps the first rows of each cache, as when tokens are taken back. */
NAME_status NAME_truncate_state(NAME_state *state, int64_t rows);
/* Makes a state that holds the same, and goes its own way: a second conversation from a shared prompt. */
NAME_status NAME_copy_state(NAME_state *state, NAME_state **copy);
/* Keeps `count` rows of the batch, in the order given. A row may be named several times, as beams are. */
NAME_status NAME_select_state(NAME_state *state, int count, const int64_t *rows);
int64_t NAME_state_rows(const NAME_state *state);

#ifdef __cplusplus
}
#endif
#endif
