/* ---- Opening the driver, the device and the weights ---- */

static const char *const usual_drivers[] = {
@DRIVERS@
};

/* Stores the address of one of the driver's functions in a function pointer. Returns whether it has that function. */
static int load_function(model *m, const char *name, void *pointer) {
  void *address = m->find ? m->find(name) : dlsym(m->library, name);
  memcpy(pointer, &address, sizeof address);
  return address != NULL;
}

HELPER int load_extension(model *m, const char *name, void *pointer) {
  cl_handle platform = NULL;
  void *address;
  m->cl.GetDeviceInfo(m->device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
  if (!(address = m->cl.GetExtensionFunctionAddressForPlatform(platform, name))) return load_function(m, name, pointer);
  memcpy(pointer, &address, sizeof address);
  return 1;
}

/* Opens a library in place of the last. A Pixel's must be enabled first, and gives its functions through another. */
static void open_library(model *m, const char *path) {
  void (*enable)(void);
  if (m->library) dlclose(m->library);
  m->find = NULL;
  if (!(m->library = dlopen(path, RTLD_NOW | RTLD_NODELETE))) { /* A driver's threads outlive the model. */
    fail(m, NAME_NO_DRIVER, "cannot open the OpenCL driver: %s", dlerror());
    return;
  }
  if (load_function(m, "enableOpenCL", &enable)) enable();
  load_function(m, "loadOpenCLPointer", &m->find);
#define CL_LOAD(result, name, parameters) \
  if (!load_function(m, "cl" #name, &m->cl.name)) fail(m, NAME_NO_DRIVER, "the OpenCL driver lacks cl%s", #name);
  CL_CALLS(CL_LOAD)
}

/* Returns a number of 32 or 64 bits, or 0. */
static uint64_t device_number(model *m, cl_handle device, uint32_t query) {
  uint64_t wide = 0;
  uint32_t narrow;
  size_t size = 0;
  if (m->cl.GetDeviceInfo(device, query, 0, NULL, &size) || size > sizeof wide) return 0;
  if (size == sizeof narrow) return m->cl.GetDeviceInfo(device, query, size, &narrow, NULL) ? 0 : narrow;
  return m->cl.GetDeviceInfo(device, query, size, &wide, NULL) ? 0 : wide;
}

/* Writes what tells one device and its driver from all others. */
static void identify(model *m, cl_handle device, char *text, size_t room) {
  char parts[4][256] = {"", "", "", ""};
  cl_handle platform = NULL;
  m->cl.GetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
  m->cl.GetDeviceInfo(device, CL_DEVICE_NAME, 255, parts[0], NULL);
  m->cl.GetPlatformInfo(platform, CL_PLATFORM_NAME, 255, parts[1], NULL);
  m->cl.GetPlatformInfo(platform, CL_PLATFORM_VERSION, 255, parts[2], NULL);
  m->cl.GetDeviceInfo(device, CL_DRIVER_VERSION, 255, parts[3], NULL);
  snprintf(text, room, "%s (%s, %s, %s) %d", parts[0], parts[1], parts[2], parts[3],
           (int)device_number(m, device, CL_DEVICE_VECTOR));
}

static int mentions(const char *text, const char *part) {
  for (; *text; text++)
    if (!strncasecmp(text, part, strlen(part))) return 1;
  return 0;
}

/* A discrete GPU is best, then an integrated one. */
static uint64_t merit(model *m, cl_handle device) {
  if ((device_number(m, device, CL_DEVICE_TYPE) & (CL_GPU | CL_CPU)) != CL_GPU) return 1;
  return 2 + device_number(m, device, CL_DEVICE_UNITS) * device_number(m, device, CL_DEVICE_CLOCK) +
         ((uint64_t)!device_number(m, device, CL_DEVICE_UNIFIED) << 40);
}

/* Takes the library's best device whose name mentions `wanted`. Returns its merit, or 0 if there is none. */
static uint64_t choose_device(model *m, const char *wanted) {
  cl_handle platforms[16], devices[16];
  uint32_t platform_count = 0, device_count, p, d;
  uint64_t best = 0;
  char text[1100];
  if (m->status || m->cl.GetPlatformIDs(16, platforms, &platform_count)) platform_count = 0;
  for (p = 0; p < platform_count && p < 16; p++) {
    if (m->cl.GetDeviceIDs(platforms[p], 0xFFFFFFFFu, 16, devices, &device_count)) continue;
    for (d = 0; d < device_count && d < 16; d++) {
      identify(m, devices[d], text, sizeof text);
      if ((!wanted || mentions(text, wanted)) && merit(m, devices[d]) > best) best = merit(m, m->device = devices[d]);
    }
  }
  return best;
}

/* Returns the first of the usual libraries that has a GPU, or else any device, or else that opens at all. On a board,
 * libOpenCL.so.1 is often a loader that knows no driver, or only one for the CPU. */
static const char *usual_driver(model *m, const char *wanted) {
  const char *found = NULL;
  int64_t best = -1, own;
  size_t at;
  for (at = 0; best < 2 && at < sizeof usual_drivers / sizeof *usual_drivers; at++) {
    open_library(m, usual_drivers[at]);
    if (!m->status && (own = (int64_t)choose_device(m, wanted)) > best) best = own, found = usual_drivers[at];
    m->status = NAME_OK, m->message[0] = 0;
  }
  return found;
}

static void adopt(model *m, cl_queue queue) {
  uint64_t properties = 0;
  cl_context context;
  check(m, m->cl.GetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL), "use the queue");
  check(m, m->cl.GetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof m->device, &m->device, NULL), "use the queue");
  m->cl.GetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
  if (properties & 1) fail(m, NAME_BAD_ARGUMENT, "the queue runs commands out of order: pass an in-order one");
  if (m->status) return;
  m->cl.RetainContext(m->context = context);
  m->cl.RetainCommandQueue(m->queue = queue);
}

static void open_device(model *m, const NAME_options *options) {
  const char *wanted = options->queue ? NULL : options->device;
  const char *path = options->driver ? options->driver : usual_driver(m, wanted);
  int32_t code;
  if (path) open_library(m, path);
  else fail(m, NAME_NO_DRIVER, "no OpenCL driver is in the usual places: give its path in the options");
  if (m->status) return;
  if (options->queue) {
    adopt(m, options->queue);
  } else if (!choose_device(m, wanted)) {
    fail(m, NAME_NO_DRIVER, "the OpenCL driver has no device%s%s", wanted ? " that matches " : "", wanted ? wanted : "");
  } else {
    m->context = m->cl.CreateContext(NULL, 1, &m->device, NULL, NULL, &code);
    if (!code) m->queue = m->cl.CreateCommandQueue(m->context, m->device, 0, &code);
    check(m, code, "open the device");
  }
}

HELPER void need(model *m, int is_met, const char *what) {
  if (!is_met) fail(m, NAME_UNSUPPORTED, "the device lacks %s: export the model for this device", what);
}

HELPER uint64_t limit(model *m, uint32_t query) { return device_number(m, m->device, query); }

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_AVX2 __builtin_cpu_supports("avx2")
#define HAS_VNNI __builtin_cpu_supports("avx512vnni")
#else
#define HAS_AVX2 0
#define HAS_VNNI 0
#endif

HELPER int has_extension(model *m, const char *name) {
  size_t size = 0;
  char *text, *at;
  int is_there = 0;
  m->cl.GetDeviceInfo(m->device, CL_DEVICE_EXTENSIONS, 0, NULL, &size);
  if (!(text = (char *)calloc(size + 1, 1))) return 0;
  m->cl.GetDeviceInfo(m->device, CL_DEVICE_EXTENSIONS, size, text, NULL);
  for (at = text; !is_there && (at = strstr(at, name)); at++)
    is_there = (at == text || at[-1] == ' ') && (!at[strlen(name)] || at[strlen(name)] == ' ');
  free(text);
  return is_there;
}

/* Returns the size of the sub-groups that Intel's matrix units take, or 0. */
HELPER size_t dpas_lanes(model *m) {
  size_t sizes[8] = {0}, least = 0, at;
  if (!has_extension(m, "cl_intel_subgroup_matrix_multiply_accumulate")) return 0;
  m->cl.GetDeviceInfo(m->device, CL_DEVICE_INTEL_SUB_GROUPS, sizeof sizes, sizes, NULL);
  for (at = 0; at < 8 && sizes[at]; at++)
    if (!least || sizes[at] < least) least = sizes[at];
  return least;
}

/* AMD's own driver names a device after its instruction set. */
HELPER int is_amd(model *m, const char *prefix) {
  char name[256] = "";
  m->cl.GetDeviceInfo(m->device, CL_DEVICE_NAME, sizeof name - 1, name, NULL);
  return has_extension(m, "cl_amd_device_attribute_query") && !strncmp(name, prefix, strlen(prefix));
}

/* Returns the version in a text such as "OpenCL 2.1", times ten. */
HELPER int version(model *m, uint32_t query) {
  char text[256] = "";
  int major = 0, minor = 0;
  m->cl.GetDeviceInfo(m->device, query, sizeof text - 1, text, NULL);
  return sscanf(text, "%*[^0-9]%d.%d", &major, &minor) == 2 ? 10 * major + minor : 0;
}

static void open_weights(model *m, const NAME_options *options) {
  uint64_t size = options->weights_size;
  m->weight_bytes = (const char *)options->weights;
  if (!m->weight_bytes) {
    struct stat status;
    const int file = options->weights_path ? open(options->weights_path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0 || fstat(file, &status)) {
      if (!options->weights_path) fail(m, NAME_BAD_WEIGHTS, "the options give no weights");
      else fail(m, NAME_BAD_WEIGHTS, "cannot read \"%s\": %s", options->weights_path, strerror(errno));
    } else if ((size = (uint64_t)status.st_size) == WEIGHT_BYTES) {
      void *mapping = mmap(NULL, WEIGHT_BYTES, PROT_READ, MAP_PRIVATE, file, 0);
      if (mapping == MAP_FAILED) fail(m, NAME_BAD_WEIGHTS, "cannot map the weights: %s", strerror(errno));
      else if (!IS_STREAMED) m->weight_bytes = (const char *)(m->mapping = mapping);
      else { /* Each run reads streamed weights again, and the file may have changed by then. */
        if (!(m->copy = malloc(WEIGHT_BYTES))) fail(m, NAME_BAD_WEIGHTS, "no memory for a copy of the weights");
        else m->weight_bytes = (const char *)memcpy(m->copy, mapping, WEIGHT_BYTES);
        munmap(mapping, WEIGHT_BYTES);
      }
    }
    if (file >= 0) close(file);
  }
  if (size != WEIGHT_BYTES)
    fail(m, NAME_BAD_WEIGHTS, "the weights have %llu bytes, and this code needs %llu", (unsigned long long)size,
         (unsigned long long)WEIGHT_BYTES);
  if (!m->status && checksum(m->weight_bytes, WEIGHT_BYTES) != WEIGHT_CHECKSUM)
    fail(m, NAME_BAD_WEIGHTS, "the weights are damaged, or were exported with other code");
}

/* `pitch` is for an image that lies over a buffer. */
HELPER cl_mem new_image(model *m, uint64_t flags, uint32_t texels, size_t width, size_t height, const void *data,
                        cl_mem buffer, size_t pitch) {
  cl_format format;
  cl_image_desc description;
  cl_mem image;
  int32_t code;
  if (m->status) return NULL;
  memset(&description, 0, sizeof description);
  format.order = CL_RGBA, format.type = texels;
  description.type = CL_IMAGE_2D, description.width = width, description.height = height;
  description.buffer = buffer, description.row_pitch = pitch;
  image = m->cl.CreateImage(m->context, flags, &format, &description, data, &code);
  need(m, code != -40, "images as large as the model's");
  check(m, code, "make an image");
  return image;
}

HELPER cl_mem new_buffer(model *m, uint64_t flags, size_t size, const void *data) {
  int32_t code = 0;
  cl_mem buffer = m->status || !size ? NULL : m->cl.CreateBuffer(m->context, flags, size, data, &code);
  check(m, code, "make a buffer");
  return buffer;
}

static void upload_weights(model *m) {
  int at;
  for (at = 0; at < WEIGHTS; at++) {
    const weight_spec *weight = &weight_specs[at];
    const char *data = m->weight_bytes + weight->offset;
    const uint64_t flags = weight->flags | CL_COPY_HOST;
    if (weight->texels) m->weights[at] = new_image(m, flags, weight->texels, weight->width, weight->height, data, NULL, 0);
    else if (weight->flags) m->weights[at] = new_buffer(m, flags, (size_t)weight->size, data);
  }
}
