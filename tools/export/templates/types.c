/* ---- What the rest shares: the OpenCL calls, the tables' types, and the model ---- */

#if defined(__GNUC__)
#define HELPER static __attribute__((unused, noinline))
#else
#define HELPER static
#endif

typedef struct _cl_mem *cl_mem;
typedef struct _cl_event *cl_event;
typedef struct _cl_context *cl_context;
typedef struct _cl_command_queue *cl_queue;
typedef void *cl_handle; /* A platform, a device, a program or a kernel. */
typedef struct { uint32_t order, type; } cl_format;
typedef struct {
  uint32_t type;
  size_t width, height, depth, array_size, row_pitch, slice_pitch;
  uint32_t mip_levels, samples;
  cl_mem buffer;
} cl_image_desc;

#define CL_INFO uint32_t, size_t, void *, size_t *
#define CL_EVENTS uint32_t, const cl_event *, cl_event *
#define CL_CALLS(X) \
  X(int32_t, GetPlatformIDs, (uint32_t, cl_handle *, uint32_t *)) \
  X(int32_t, GetPlatformInfo, (cl_handle, CL_INFO)) \
  X(void *, GetExtensionFunctionAddressForPlatform, (cl_handle, const char *)) \
  X(int32_t, GetDeviceIDs, (cl_handle, uint64_t, uint32_t, cl_handle *, uint32_t *)) \
  X(int32_t, GetDeviceInfo, (cl_handle, CL_INFO)) \
  X(int32_t, GetCommandQueueInfo, (cl_queue, CL_INFO)) \
  X(int32_t, GetMemObjectInfo, (cl_mem, CL_INFO)) \
  X(int32_t, GetImageInfo, (cl_mem, CL_INFO)) \
  X(int32_t, GetProgramInfo, (cl_handle, CL_INFO)) \
  X(int32_t, GetProgramBuildInfo, (cl_handle, cl_handle, CL_INFO)) \
  X(int32_t, GetKernelWorkGroupInfo, (cl_handle, cl_handle, CL_INFO)) \
  X(cl_context, CreateContext, (const intptr_t *, uint32_t, const cl_handle *, void *, void *, int32_t *)) \
  X(cl_queue, CreateCommandQueue, (cl_context, cl_handle, uint64_t, int32_t *)) \
  X(cl_mem, CreateBuffer, (cl_context, uint64_t, size_t, const void *, int32_t *)) \
  X(cl_mem, CreateSubBuffer, (cl_mem, uint64_t, uint32_t, const void *, int32_t *)) \
  X(cl_mem, CreateImage, (cl_context, uint64_t, const cl_format *, const cl_image_desc *, const void *, int32_t *)) \
  X(cl_handle, CreateProgramWithSource, (cl_context, uint32_t, const char *const *, const size_t *, int32_t *)) \
  X(cl_handle, CreateProgramWithBinary, \
    (cl_context, uint32_t, const cl_handle *, const size_t *, const char *const *, int32_t *, int32_t *)) \
  X(int32_t, BuildProgram, (cl_handle, uint32_t, const cl_handle *, const char *, void *, void *)) \
  X(cl_handle, CreateKernel, (cl_handle, const char *, int32_t *)) \
  X(int32_t, SetMemObjectDestructorCallback, (cl_mem, void (*)(cl_mem, void *), void *)) \
  X(int32_t, SetKernelArg, (cl_handle, uint32_t, size_t, const void *)) \
  X(int32_t, EnqueueNDRangeKernel, \
    (cl_queue, cl_handle, uint32_t, const size_t *, const size_t *, const size_t *, CL_EVENTS)) \
  X(int32_t, EnqueueReadBuffer, (cl_queue, cl_mem, uint32_t, size_t, size_t, void *, CL_EVENTS)) \
  X(int32_t, EnqueueWriteBuffer, (cl_queue, cl_mem, uint32_t, size_t, size_t, const void *, CL_EVENTS)) \
  X(int32_t, EnqueueCopyBuffer, (cl_queue, cl_mem, cl_mem, size_t, size_t, size_t, CL_EVENTS)) \
  X(int32_t, EnqueueCopyBufferRect, \
    (cl_queue, cl_mem, cl_mem, const size_t *, const size_t *, const size_t *, size_t, size_t, size_t, size_t, CL_EVENTS)) \
  X(int32_t, EnqueueFillBuffer, (cl_queue, cl_mem, const void *, size_t, size_t, size_t, CL_EVENTS)) \
  X(int32_t, EnqueueReadImage, \
    (cl_queue, cl_mem, uint32_t, const size_t *, const size_t *, size_t, size_t, void *, CL_EVENTS)) \
  X(int32_t, EnqueueWriteImage, \
    (cl_queue, cl_mem, uint32_t, const size_t *, const size_t *, size_t, size_t, const void *, CL_EVENTS)) \
  X(int32_t, EnqueueBarrierWithWaitList, (cl_queue, CL_EVENTS)) \
  X(int32_t, EnqueueMarkerWithWaitList, (cl_queue, CL_EVENTS)) \
  X(int32_t, Flush, (cl_queue)) \
  X(int32_t, Finish, (cl_queue)) \
  X(int32_t, RetainContext, (cl_context)) \
  X(int32_t, RetainCommandQueue, (cl_queue)) \
  X(int32_t, RetainMemObject, (cl_mem)) \
  X(int32_t, ReleaseMemObject, (cl_mem)) \
  X(int32_t, ReleaseKernel, (cl_handle)) \
  X(int32_t, ReleaseProgram, (cl_handle)) \
  X(int32_t, ReleaseCommandQueue, (cl_queue)) \
  X(int32_t, ReleaseContext, (cl_context))

enum {
  CL_PLATFORM_VERSION = 0x901, CL_PLATFORM_NAME = 0x902,
  CL_DEVICE_TYPE = 0x1000, CL_DEVICE_UNITS = 0x1002, CL_DEVICE_WORK_GROUP = 0x1004, CL_DEVICE_VECTOR = 0x103A,
  CL_DEVICE_CLOCK = 0x100C, CL_DEVICE_ALLOCATION = 0x1010, CL_DEVICE_IMAGE_WIDTH = 0x1011,
  CL_DEVICE_IMAGE_HEIGHT = 0x1012, CL_DEVICE_ALIGNMENT = 0x1019, CL_DEVICE_LOCAL_MEMORY = 0x1023,
  CL_DEVICE_NAME = 0x102B, CL_DRIVER_VERSION = 0x102D, CL_DEVICE_EXTENSIONS = 0x1030, CL_DEVICE_PLATFORM = 0x1031,
  CL_DEVICE_UNIFIED = 0x1035, CL_DEVICE_IMAGES = 0x1016, CL_DEVICE_PITCH = 0x104A, CL_DEVICE_NV_MAJOR = 0x4000,
  CL_DEVICE_INTEL_SUB_GROUPS = 0x4108,
  CL_QUEUE_CONTEXT = 0x1090, CL_QUEUE_DEVICE = 0x1091, CL_QUEUE_PROPERTIES = 0x1093,
  CL_MEM_TYPE = 0x1100, CL_MEM_FLAGS = 0x1101,
  CL_MEM_SIZE = 0x1102, CL_MEM_CONTEXT = 0x1106, CL_BUFFER = 0x10F0, CL_IMAGE_2D = 0x10F1,
  CL_IMAGE_FORMAT = 0x1110, CL_IMAGE_WIDTH = 0x1114, CL_IMAGE_HEIGHT = 0x1115, CL_REGION = 0x1220,
  CL_PROGRAM_DEVICE_COUNT = 0x1162, CL_PROGRAM_BINARY_SIZES = 0x1165, CL_PROGRAM_BINARIES = 0x1166,
  CL_DEVICE_VERSION = 0x102F, CL_DEVICE_LANGUAGE = 0x103D, CL_KERNEL_WORK_GROUP = 0x11B0,
  CL_KERNEL_REQUIRED_GROUP = 0x11B1, CL_KERNEL_LOCAL_MEMORY = 0x11B2, CL_PROGRAM_LOG = 0x1183, CL_RGBA = 0x10B5,
  CL_UINT8 = 0x10D2 /* normalised */, CL_UINT32 = 0x10DC, CL_FLOAT16 = 0x10DD, CL_FLOAT32 = 0x10DE,
  CL_MEM_PROPERTIES = 0x110A, CL_KHR_DMA_BUF = 0x2067,
  CL_ARM_TYPE = 0x40B2, CL_ARM_DMA_BUF = 0x40B4, CL_ARM_HARDWARE_BUFFER = 0x41E2,
  CL_QCOM_PADDING = 0x40A0, CL_QCOM_UNCACHED = 0x40A4, CL_QCOM_WRITEBACK = 0x40A5, CL_QCOM_ION = 0x40A8,
  CL_QCOM_HARDWARE_BUFFER = 0x4119, CL_QCOM_DMA_BUF = 0x411D, CL_QCOM_MOST_RECORDED = 0x41DE,
  CL_QCOM_HOST_POINTER = 1 << 29, CL_QCOM_RECORDABLE = 1 << 30,
  CL_CPU = 2, CL_GPU = 4, CL_READ_WRITE = 1, CL_READ_ONLY = 4, CL_USE_HOST = 8, CL_COPY_HOST = 32
};

typedef struct {
  const char *name, *type;
  int rank;
  uint32_t texels; /* The channel type of its image, or 0 for a buffer. */
  int64_t shape[NAME_MAX_RANK];
} port_spec;
typedef struct {
  const char *name, *options;
  const char *key; /* It names the program in the cache. */
  uint32_t pieces;
  const char *const *source;
  int language;      /* The version of OpenCL C, times ten. */
  uint64_t features; /* A bit for each of `feature_names` that it needs. */
  int self_test;     /* The number of a program that the device must pass, or -1. */
} program_spec;
/* A launch takes the first of its choices that the device can run. Its work-groups have 0 items if any size will do. */
typedef struct { int program; size_t items; } choice_spec;
typedef struct {
  uint64_t offset, size, flags; /* It has no flags if it is only streamed. */
  uint32_t texels, width, height;
} weight_spec;
/* A side of 0 is open: the frame's follows from the port's shape, and the model's is then the frame's. */
enum { NO_PICTURE, STRETCH_FIT, LETTERBOX_FIT, CROP_FIT };
typedef struct { int fit, has_chroma, is_batched; int64_t size[2], input_size[2]; } picture_spec;
/* `journal` is the slot of the rows that a run writes over, or -1. The next slot has where each run of them starts.
 * `batch` is the axis of the batch, or -1. */
typedef struct { int input, output, axis, grows, recurs, journal, batch, is_batch_fixed; } carried_spec;
/* A suspect counts only with its witness, which follows it. The message of an index has two parts, around it. */
enum { INDEX_CHECK, OVERFLOW_CHECK, SUSPECT_CHECK, WITNESS_CHECK };
typedef struct { int kind; const char *before, *after; } check_spec;

/* A buffer or an image that grows as needed. */
typedef struct {
  cl_mem memory;
  size_t size, width, height;
  size_t wanted; /* The launches that come next need so many of its bytes. */
  int is_budgeted;
} block;

/* The inputs have the first slots, and the outputs the next. The rest pass from one call of a plan to another. */
typedef struct {
  block own, bound;
  block *used;
  int64_t most;    /* Under a memory budget, this is 1 more than the bytes that it may take. */
  int is_external; /* The bound memory must be acquired for each run. */
} slot;

/* An argument is set again only if its value has changed, or is memory that was released since. */
typedef struct { uint64_t value; int is_set, launch; } argument;

typedef struct {
  cl_handle kernel;
  int chosen, first_argument; /* It has taken this one of its choices. */
  int steady_runs;            /* It has had the same grid and arguments in so many runs. */
  uint32_t rank;              /* This is 0 if it has no work. */
  size_t grid[3], group[3];
} launch_state;

/* The driver holds the launches from `first` to before `end`, or has refused to if there is no handle. */
typedef struct { cl_handle handle; int first, end; } recording;

/* These are the calls of cl_khr_command_buffer, or else of cl_qcom_recordable_queues. */
typedef struct {
  cl_handle (*create)(uint32_t, const cl_queue *, const uint64_t *, int32_t *);
  int32_t (*add)(cl_handle, cl_queue, const uint64_t *, cl_handle, uint32_t, const size_t *, const size_t *,
                 const size_t *, uint32_t, const uint32_t *, uint32_t *, void *);
  int32_t (*enqueue)(uint32_t, cl_queue *, cl_handle, CL_EVENTS);
  cl_handle (*create_qcom)(cl_queue, int32_t *);
  int32_t (*enqueue_qcom)(cl_queue, cl_handle, size_t, void *, size_t, void *, size_t, void *, size_t, void *, CL_EVENTS);
  int32_t (*end)(cl_handle), (*release)(cl_handle);
  cl_queue queue; /* Qualcomm's driver records what this queue is given. */
  int most;       /* A recording holds so many launches. */
} recorder_calls;

typedef struct {
  int (*fits)(NAME_model *); /* If so, it has set the symbols and described the ports. */
  void (*run)(NAME_model *);
  int first_check, checks;
  int may_stop_early; /* The host takes part in a run, and may end it. */
} plan;

struct NAME_model {
#define CL_FIELD(result, name, parameters) result(*name) parameters;
  struct { CL_CALLS(CL_FIELD) } cl;
  void *library, *(*find)(const char *); /* A library that has `find` gives its functions only through that. */
  cl_handle device;
  cl_context context;
  cl_queue queue;
  int is_ready;
  NAME_status status; /* Once this is set, the helpers do nothing until the next call. */
  char message[1024], warning[1200];
  size_t warning_start; /* What it says about the cache ends here. */

  const char *weight_bytes;
  void *mapping, *copy;
  cl_mem weights[WEIGHTS + 1];
  cl_handle programs[PROGRAMS + 1];
  signed char verdicts[PROGRAMS + 1]; /* This is 1 for a self-test that has passed, and -1 for one that has failed. */
  char *folder, is_refused[CHOICES + 1], first_reason[601];
  int fallbacks;
  uint64_t features;
  block blocks[BLOCKS + 1];
  slot slots[SLOTS];
  cl_mem views[VIEWS + 1];
  int view_order[VIEWS + 1], view_count;
  size_t tallest;

  argument arguments[ARGUMENTS + 1];
  launch_state launches[LAUNCHES + 1];
  int launch; /* Its arguments are being set, and the next has this position. */
  uint32_t position, launched, max_queued;
  int is_blocking, replays;
  recorder_calls recorder;
  recording recordings[SEQUENCES + 1];
  void (*observer)(NAME_model *, int); /* The harness makes the launches itself, through this. */
  int32_t (*acquire)(cl_queue, uint32_t, const cl_mem *, CL_EVENTS), (*give_back)(cl_queue, uint32_t, const cl_mem *, CL_EVENTS);

  NAME_tensor ports[PORTS];
  int is_described, has_run, in_place[PORTS], is_unchanged[PORTS];
  int is_fresh[PORTS]; /* For state that no run has filled, this is 2 more than the axis of its rows, or else 1. */
  const NAME_input *given;
  int64_t sizes[SYMBOLS + 1], stretches[STRETCHES + 1], numbers[NUMBERS + 1];
  int64_t needed_bytes, state_bytes; /* The temporaries of the present run take at least so much, and its state so much. */
  uint32_t draws, entropy;

  /* Kernels set a word of their plan's status buffer when a check fails. It stays set until that is reported. */
  const plan *running;
  cl_mem status_buffers[CHECKS + 1]; /* By the plan's first check. */
  int32_t words[CHECKS + 1];
  NAME_state *uncommitted; /* An enqueued run has used this state, and may still fail. */
};
typedef NAME_model model;

HELPER void fail(model *m, NAME_status status, const char *format, ...) {
  va_list values;
  if (m->status) return;
  m->status = status;
  va_start(values, format);
  vsnprintf(m->message, sizeof m->message, format, values);
  va_end(values);
}

HELPER void check(model *m, int32_t code, const char *what) {
  if (code == -4 || code == -6 || code == -61) fail(m, NAME_NO_MEMORY, "no memory is left to %s", what);
  else if (code) fail(m, NAME_DRIVER_FAILED, "the driver cannot %s: OpenCL error %d", what, (int)code);
}

/* Two running sums of 64-bit words. They find damage and mix-ups, at the speed of memory. */
HELPER uint64_t checksum(const char *bytes, size_t size) {
  uint64_t low = size, high = 0, word;
  size_t at;
  for (at = 0; at + 8 <= size; at += 8) {
    memcpy(&word, bytes + at, 8);
    high += low += word ^ word >> 32;
  }
  for (; at < size; at++) high += low += (unsigned char)bytes[at];
  return low ^ (high << 1 | high >> 63);
}
