/* ---- Building the programs, and choosing a kernel for each launch ---- */

static cl_handle from_binary(model *m, const program_spec *spec, const char *binary, size_t size) {
  int32_t code;
  cl_handle program = m->cl.CreateProgramWithBinary(m->context, 1, &m->device, &size, &binary, NULL, &code);
  if (code) return NULL;
  if (!m->cl.BuildProgram(program, 1, &m->device, spec->options, NULL, NULL)) return program;
  m->cl.ReleaseProgram(program);
  return NULL;
}

/* Returns NULL, or memory to free that has room for some more bytes. */
static char *binary_of(model *m, cl_handle program, size_t *size) {
  uint32_t devices = 0;
  char *binary;
  m->cl.GetProgramInfo(program, CL_PROGRAM_DEVICE_COUNT, sizeof devices, &devices, NULL);
  if (devices != 1 || m->cl.GetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof *size, size, NULL)) return NULL;
  if (!(binary = (char *)calloc(*size + 64, 1))) return NULL;
  if (!m->cl.GetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL)) return binary;
  free(binary);
  return NULL;
}

static void insert(char *at, const char *text, size_t *size) {
  memmove(at + strlen(text), at, strlen(at) + 1);
  memcpy(at, text, strlen(text));
  *size += strlen(text);
}

/* NVIDIA's driver compiles for sm_90, which lacks Hopper's own instructions. So a kernel writes them as comments, and
 * its binary, which is PTX text, is edited and built again. */
static cl_handle completed(model *m, const program_spec *spec, cl_handle first) {
  const char *registers = strstr(spec->options, "maxrregcount=");
  size_t size;
  char *text = binary_of(m, first, &size), *at = text ? strstr(text, ".target sm_90") : NULL, line[32];
  cl_handle program = NULL;
  m->cl.ReleaseProgram(first);
  if (at) {
    insert(at + strlen(".target sm_90"), "a", &size);
    if (registers && !strstr(text, ".maxnreg") && (at = strstr(text, ".entry")) && (at = strchr(at, '{'))) {
      snprintf(line, sizeof line, ".maxnreg %d\n", atoi(strchr(registers, '=') + 1));
      insert(at, line, &size);
    }
    for (at = text; (at = strstr(at, DEFERRED));) memset(at, ' ', strlen(DEFERRED));
    program = from_binary(m, spec, text, size);
  }
  free(text);
  need(m, program != NULL, "the feature \"ptx_wgmma\"");
  return program;
}

static cl_handle from_source(model *m, const program_spec *spec) {
  int32_t code;
  uint32_t piece;
  cl_handle program = m->cl.CreateProgramWithSource(m->context, spec->pieces, spec->source, NULL, &code);
  check(m, code, "take a kernel");
  if (!code && (code = m->cl.BuildProgram(program, 1, &m->device, spec->options, NULL, NULL))) {
    size_t size = 0;
    char *log;
    m->cl.GetProgramBuildInfo(program, m->device, CL_PROGRAM_LOG, 0, NULL, &size);
    if ((log = (char *)calloc(size + 1, 1))) m->cl.GetProgramBuildInfo(program, m->device, CL_PROGRAM_LOG, size, log, NULL);
    fail(m, NAME_DRIVER_FAILED, "the driver cannot build the kernel \"%s\": %s", spec->name, log ? log : "");
    free(log);
  }
  for (piece = 0; !code && piece < spec->pieces; piece++)
    if (strstr(spec->source[piece], DEFERRED)) return completed(m, spec, program);
  return program;
}

/* An entry of the cache is a binary and then its checksum. A cache that fails costs time, and is never an error. */
static cl_handle from_cache(model *m, const program_spec *spec, const char *path) {
  struct stat status;
  cl_handle program = NULL;
  FILE *file = stat(path, &status) || status.st_size <= 8 ? NULL : fopen(path, "rb");
  const size_t size = file ? (size_t)status.st_size - 8 : 0;
  char *entry = file ? (char *)malloc(size + 8) : NULL;
  if (entry && fread(entry, size + 8, 1, file)) {
    const uint64_t sum = checksum(entry, size);
    if (!memcmp(&sum, entry + size, 8)) program = from_binary(m, spec, entry, size);
  }
  if (file) fclose(file);
  free(entry);
  return program;
}

static void keep(model *m, cl_handle program, const char *path) {
  char draft[4200];
  size_t size;
  char *entry = binary_of(m, program, &size);
  int file;
  snprintf(draft, sizeof draft, "%s.XXXXXX", path);
  if (entry && (file = mkstemp(draft)) >= 0) {
    const uint64_t sum = checksum(entry, size);
    int is_whole;
    memcpy(entry + size, &sum, 8);
    is_whole = write(file, entry, size + 8) == (ssize_t)(size + 8);
    if (close(file) || !is_whole || rename(draft, path)) unlink(draft);
  }
  free(entry);
}

/* Writes the path of one of a program's entries in the cache. Returns whether it has any. */
static int entry_path(model *m, const char *folder, const program_spec *spec, const char *suffix, char *path) {
  char identity[1100];
  identify(m, m->device, identity, sizeof identity);
  return folder && snprintf(path, 4096, "%s/%s-%016llx.%s", folder, spec->key,
                            (unsigned long long)checksum(identity, strlen(identity)), suffix) < 4096;
}

/* Returns a program from the cache or else from its source, or NULL. */
static cl_handle build(model *m, const char *folder, const program_spec *spec) {
  char path[4096];
  const int is_kept = entry_path(m, folder, spec, "bin", path);
  cl_handle program = is_kept ? from_cache(m, spec, path) : NULL;
  if (program) return program;
  program = from_source(m, spec);
  if (is_kept && !m->status) keep(m, program, path);
  if (program && m->status) m->cl.ReleaseProgram(program), program = NULL;
  return program;
}

static cl_handle new_kernel(model *m, const char *folder, int number) {
  int32_t code = 0;
  cl_handle kernel = NULL;
  if (!m->status && !m->programs[number]) m->programs[number] = build(m, folder, &program_specs[number]);
  if (!m->status) kernel = m->cl.CreateKernel(m->programs[number], program_specs[number].name, &code);
  check(m, code, "make a kernel");
  return kernel;
}

/* A test of the device gets a kernel whose argument is a buffer of `TEST_WORDS` ints, each -1. It has a queue of its own,
 * since the caller's may be waiting for an event. It returns 1 for a pass, 0 for a failure, and -1 if it could not tell. */
#define TEST_WORDS 64
typedef int device_test(model *, cl_queue, cl_handle, cl_mem);

/* Runs a test, unless an empty file in the cache says that this driver has passed it or failed it. */
static int passes(model *m, const char *folder, const program_spec *spec, device_test *test) {
  char passed[4096], failed[4096];
  const int is_kept = entry_path(m, folder, spec, "passed", passed) && entry_path(m, folder, spec, "failed", failed);
  int32_t words[TEST_WORDS], code = -1;
  int verdict = -1, file;
  cl_handle program, kernel = NULL;
  cl_queue queue = NULL;
  cl_mem buffer;
  if (is_kept && !access(failed, F_OK)) return 0;
  if (is_kept && !access(passed, F_OK)) return 1;
  memset(words, -1, sizeof words);
  program = build(m, NULL, spec), buffer = new_buffer(m, CL_READ_WRITE | CL_COPY_HOST, sizeof words, words);
  if (!m->status) kernel = m->cl.CreateKernel(program, spec->name, &code);
  if (!code) queue = m->cl.CreateCommandQueue(m->context, m->device, 0, &code);
  if (!code && !m->cl.SetKernelArg(kernel, 0, sizeof buffer, &buffer)) verdict = test(m, queue, kernel, buffer);
  if (verdict >= 0 && is_kept && (file = open(verdict ? passed : failed, O_WRONLY | O_CREAT | O_CLOEXEC, 0600)) >= 0) close(file);
  if (queue) m->cl.Finish(queue), m->cl.ReleaseCommandQueue(queue);
  if (buffer) m->cl.ReleaseMemObject(buffer);
  if (kernel) m->cl.ReleaseKernel(kernel);
  if (program) m->cl.ReleaseProgram(program);
  m->status = NAME_OK, m->message[0] = 0;
  return verdict > 0;
}

/* A self-test runs as one work-group, and must write 0. */
static int writes_zero(model *m, cl_queue queue, cl_handle kernel, cl_mem buffer) {
  size_t group[3] = {0, 0, 0};
  int32_t result;
  int axis;
  m->cl.GetKernelWorkGroupInfo(kernel, m->device, CL_KERNEL_REQUIRED_GROUP, sizeof group, group, NULL);
  for (axis = 0; axis < 3; axis++) group[axis] += !group[axis];
  if (m->cl.EnqueueNDRangeKernel(queue, kernel, 3, NULL, group, group, 0, NULL, NULL)) return -1;
  return m->cl.EnqueueReadBuffer(queue, buffer, 1, 0, sizeof result, &result, 0, NULL, NULL) ? -1 : !result;
}

/* Returns the kernel of a choice, or fails with the reason why the device cannot run it. */
static cl_handle try_choice(model *m, const char *folder, const choice_spec *choice) {
  const program_spec *spec = &program_specs[choice->program];
  const uint64_t lacking = spec->features & ~m->features;
  size_t items = 0;
  uint64_t local = 0;
  cl_handle kernel;
  int at;
  for (at = 0; at < FEATURES; at++)
    if (lacking >> at & 1)
      fail(m, NAME_UNSUPPORTED, "the kernel \"%s\" needs the feature \"%s\"", spec->name, feature_names[at]);
  /* A device of OpenCL 3.0 takes OpenCL C 3.0, although it may name 1.2 as its language. */
  if (spec->language > 12 && spec->language > version(m, CL_DEVICE_LANGUAGE) &&
      (spec->language < 30 || spec->language > version(m, CL_DEVICE_VERSION)))
    fail(m, NAME_UNSUPPORTED, "the kernel \"%s\" needs OpenCL C %d.%d", spec->name, spec->language / 10, spec->language % 10);
  if (!m->status && spec->self_test >= 0) {
    if (!m->verdicts[spec->self_test])
      m->verdicts[spec->self_test] = passes(m, folder, &program_specs[spec->self_test], writes_zero) ? 1 : -1;
    if (m->verdicts[spec->self_test] < 0)
      fail(m, NAME_UNSUPPORTED, "the kernel \"%s\" needs a device that passes the self-test \"%s\"", spec->name,
           program_specs[spec->self_test].name);
  }
  if (!(kernel = new_kernel(m, folder, choice->program))) return NULL;
  check(m, m->cl.GetKernelWorkGroupInfo(kernel, m->device, CL_KERNEL_WORK_GROUP, sizeof items, &items, NULL), "describe a kernel");
  m->cl.GetKernelWorkGroupInfo(kernel, m->device, CL_KERNEL_LOCAL_MEMORY, sizeof local, &local, NULL);
  /* NVIDIA's driver answers less than it allows. */
  if (has_extension(m, "cl_nv_device_attribute_query")) items = (size_t)limit(m, CL_DEVICE_WORK_GROUP), local = 0;
  if (choice->items > items)
    fail(m, NAME_UNSUPPORTED, "the kernel \"%s\" runs in work-groups of %d items, but the device allows it %d", spec->name,
         (int)choice->items, (int)items);
  if (local > limit(m, CL_DEVICE_LOCAL_MEMORY))
    fail(m, NAME_UNSUPPORTED, "the kernel \"%s\" needs %d bytes of local memory", spec->name, (int)local);
  if (m->status) m->cl.ReleaseKernel(kernel), kernel = NULL;
  return kernel;
}

/* Gives each of some launches its kernel, unless it has one. */
static void choose_kernels(model *m, int first, int end) {
  int at;
  if (first == end || m->launches[end - 1].kernel) return;
  for (at = first; at < end && !m->status; at++) {
    const int *own = &choices_of_launches[first_choices[at]], last = first_choices[at + 1] - first_choices[at] - 1;
    int *chosen = &m->launches[at].chosen;
    cl_handle *kernel = &m->launches[at].kernel;
    if (*kernel) continue;
    for (*chosen = 0; *chosen < last; ++*chosen) {
      if (!m->is_refused[own[*chosen]] && (*kernel = try_choice(m, m->folder, &choice_specs[own[*chosen]]))) break;
      if (!*m->first_reason) snprintf(m->first_reason, sizeof m->first_reason, "%.600s", m->message);
      m->is_refused[own[*chosen]] = 1, m->status = NAME_OK, m->message[0] = 0;
    }
    if (!*kernel) *kernel = try_choice(m, m->folder, &choice_specs[own[last]]);
    m->fallbacks += *kernel && *chosen > 0;
  }
  if (m->fallbacks)
    snprintf(m->warning + m->warning_start, sizeof m->warning - m->warning_start, "%s%d of %d launches use a fallback kernel, which "
             "may be slower. Export for this device's own profile. The first reason: %s", m->warning_start ? " " : "", m->fallbacks,
             LAUNCHES, m->first_reason);
}

/* Creates the folder of the cache with those above it. If that fails, the model runs without a cache, and says so. */
static void open_cache(model *m, const char *folder) {
  struct stat status;
  char *at;
  int cause = 0;
  if (!folder || !*folder) return;
  if (!(m->folder = (char *)malloc(strlen(folder) + 1))) {
    fail(m, NAME_NO_MEMORY, "no memory is left for the name of the cache");
    return;
  }
  for (at = strcpy(m->folder, folder); (at = strchr(at + 1, '/')); *at = '/') *at = 0, mkdir(m->folder, 0700);
  if (mkdir(folder, 0700) && errno != EEXIST) cause = errno;
  else if (stat(folder, &status) || !S_ISDIR(status.st_mode)) cause = ENOTDIR;
  else if (access(folder, W_OK | X_OK)) cause = errno;
  if (cause)
    m->warning_start = (size_t)snprintf(m->warning, sizeof m->warning, "The cache \"%.200s\" cannot be written: %.60s.", folder, strerror(cause));
}
