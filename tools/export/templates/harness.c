#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE /* for MAP_ANONYMOUS */
#endif
#include "NAME.c"

#include <signal.h>
#include <sys/wait.h>

@CONSTANTS@
#if MODEL_KEY != HARNESS_KEY
#error "NAME.c was exported again since this file was: export it with --harness"
#endif

/* ---- Reading harness.data, whose checksum has been checked ---- */

typedef const uint64_t *words;
typedef struct { const char *bytes; size_t size; } blob;
enum { QUERIES, PROBES, INPUTS, OUTPUTS, EXPECTED_LAUNCHES, TASKS };

static const char *bundle;

static blob next_blob(words *at) {
  blob found;
  found.bytes = bundle + (*at)[0], found.size = (size_t)(*at)[1], *at += 2;
  return found;
}

static double next_real(words *at) {
  double number;
  memcpy(&number, (*at)++, sizeof number);
  return number;
}

/* A list starts with the number of its items, and each item with its length. */
static words item(words list, uint64_t number) {
  for (list++; number--;) list += 1 + *list;
  return list + 1;
}

static words section(int number) {
  const uint64_t start = ((words)(const void *)(bundle + BUNDLE_BYTES))[-1];
  return item((words)(const void *)(bundle + start), (uint64_t)number);
}

/* A type is its letter, "f", "i" or "u", times 256 plus its bytes. */
static double element(const char *data, uint64_t type, size_t index) {
  const int size = (int)(type & 255), letter = (int)(type >> 8), unused = 64 - 8 * size;
  uint64_t bits = 0;
  uint32_t narrow;
  float single;
  double wide;
  memcpy(&bits, data + index * (size_t)size, (size_t)size);
  if (letter != 'f') return letter == 'u' ? (double)bits : (double)((int64_t)(bits << unused) >> unused);
  if (size == 8) return memcpy(&wide, &bits, 8), wide;
  narrow = (uint32_t)bits;
  if (size == 2 && !(bits & 0x7C00)) return (bits >> 15 ? -1.0 : 1.0) * (double)(bits & 1023) / (1 << 24);
  if (size == 2) narrow = (narrow >> 15 << 31) + ((narrow & 0x7FFF) << 13) + ((~narrow & 0x7C00 ? 112u : 224u) << 23);
  return memcpy(&single, &narrow, 4), single;
}

#define VERY_WRONG 1e30
static double magnitude(double x) { return x < 0 ? -x : x; }

/* Returns the largest difference as a share of the largest finite expected value. Without `places`, all are compared. */
static double error_of(const char *actual, const char *expected, uint64_t type, size_t count, const char *places) {
  double largest = 0, worst = 0;
  size_t at;
  for (at = 0; at < count; at++) {
    const double own = element(actual, type, places ? (size_t)element(places, 'u' << 8 | 4, at) : at);
    const double wanted = element(expected, type, at);
    double difference = own == wanted || (own != own && wanted != wanted) ? 0 : magnitude(own - wanted);
    if (places && type == ('u' << 8 | 1) && difference > 128) difference = 256 - difference; /* It may be signed. */
    if (!(difference < VERY_WRONG)) return VERY_WRONG;
    if (magnitude(wanted) > largest && wanted - wanted == 0) largest = magnitude(wanted);
    if (difference > worst) worst = difference;
  }
  return worst / (largest > 0 ? largest : 1);
}

/* ---- The report, which stages add to. Each runs in a process of its own, since a driver may crash or hang. ---- */

#define STEP_SECONDS 300

typedef struct { int reference, best; double reference_us, best_us; } task_state; /* Trials count from 1 here. */

static struct findings {
  char text[1 << 24], problems[1 << 14], doing[400];
  size_t length, whole; /* Only the first `whole` bytes are complete members. */
  int has_device, is_right, trials, failures;
  uint64_t next_trial;
  task_state tasks[TASK_COUNT + 1];
} *found;

static NAME_options settings;

static void put(const char *format, ...) {
  const size_t room = sizeof found->text - found->length;
  va_list values;
  int length;
  va_start(values, format);
  length = vsnprintf(found->text + found->length, room, format, values);
  va_end(values);
  if (length < 0 || (size_t)length >= room) abort();
  found->length += (size_t)length;
}

/* A driver's text may be anything, so other bytes than ASCII are taken for Latin-1. */
static void put_text(const char *text) {
  put("\"");
  for (; *text; text++) put(*text == '"' || *text == '\\' || *text < 32 || *text > 126 ? "\\u%04x" : "%c", (unsigned char)*text);
  put("\"");
}

/* Starts a member of the report, which completes the one before. */
static void member(const char *name) {
  found->whole = found->length;
  put(",\n\"%s\": ", name);
}

static void problem(const char *what, const char *why) {
  const size_t length = strlen(found->problems);
  snprintf(found->problems + length, sizeof found->problems - length, "%s: %s\n", what, why);
  printf("PROBLEM: %s: %s\n", what, why);
}

/* Says what is about to be done, in case it never ends. */
static void doing(const char *verb, const char *object) {
  snprintf(found->doing, sizeof found->doing, "%s %s", verb, object);
  alarm(STEP_SECONDS);
}

/* Returns 0, or else the signal that ended the stage. */
static int run_stage(void (*stage)(void)) {
  int status = 0;
  const pid_t child = fork();
  if (!child) {
    signal(SIGINT, SIG_DFL);
    stage();
    found->whole = found->length;
    _exit(0);
  }
  while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  found->length = found->whole;
  if (child > 0 && !status) return 0;
  status = WIFSIGNALED(status) ? WTERMSIG(status) : SIGABRT;
  problem(status == SIGINT ? "interrupted" : status == SIGALRM ? "the driver hung" : "the process crashed", found->doing);
  return status;
}

/* The model itself needs neither of these. */
static int32_t (*event_time)(cl_event, CL_INFO), (*release_event)(cl_event);

/* Gives a model a queue whose events can be timed. */
static void start_profiling(model *m) {
  int32_t code;
  const cl_queue queue = m->cl.CreateCommandQueue(m->context, m->device, 2, &code);
  check(m, code, "make a queue for profiling");
  if (!load_function(m, "clGetEventProfilingInfo", &event_time) || !load_function(m, "clReleaseEvent", &release_event))
    fail(m, NAME_NO_DRIVER, "the driver cannot time events");
  if (!m->status) m->cl.Finish(m->queue), m->cl.ReleaseCommandQueue(m->queue), m->queue = queue;
}

/* Returns the microseconds of a finished launch, and releases its event. */
static double microseconds(cl_event event) {
  uint64_t start = 0, end = 0;
  if (!event) return 0;
  event_time(event, 0x1282, sizeof start, &start, NULL), event_time(event, 0x1283, sizeof end, &end, NULL);
  release_event(event);
  return end > start ? (double)(end - start) / 1000 : 0;
}

static int ascending(const void *a, const void *b) { return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b); }

static double median(double *numbers, int count) {
  qsort(numbers, (size_t)count, sizeof *numbers, ascending);
  return numbers[count / 2];
}

/* Reads an image from its corner, or else some bytes of a buffer. The caller frees them. */
static char *read_back(model *m, cl_mem memory, size_t offset, size_t size, size_t width, size_t height) {
  size_t origin[3] = {0, 0, 0}, region[3] = {0, 0, 1};
  char *data = (char *)calloc(size + 1, 1);
  if (!data) abort();
  region[0] = width, region[1] = height;
  if (size && !m->status)
    check(m, width ? m->cl.EnqueueReadImage(m->queue, memory, 1, origin, region, 0, 0, data, 0, NULL, NULL)
                   : m->cl.EnqueueReadBuffer(m->queue, memory, 1, offset, size, data, 0, NULL, NULL), "read a result");
  return data;
}

@STAGES@
/* ---- The program ---- */

static int open_bundle(const char *path) {
  struct stat status;
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  void *mapping = MAP_FAILED;
  if (file < 0) return fprintf(stderr, "cannot read \"%s\": %s\n", path, strerror(errno)), 0;
  if (!fstat(file, &status) && (uint64_t)status.st_size == BUNDLE_BYTES) mapping = mmap(NULL, BUNDLE_BYTES, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (mapping != MAP_FAILED && checksum(bundle = (const char *)mapping, BUNDLE_BYTES) == BUNDLE_CHECKSUM) return 1;
  return fprintf(stderr, "\"%s\" is damaged, or was exported with other code\n", path), 0;
}

static int usage(void) {
  fputs("usage: harness [-o REPORT] [--folder FOLDER] [--seconds N] [--driver LIBRARY] [--device TEXT]\n"
        "  -o         the report to write (default: report.json)\n"
        "  --folder   it holds NAME.weights and harness.data (default: the current one)\n"
        "  --seconds  how long to tune for, at most (default: 600)\n", stderr);
  return 2;
}

int main(int count, char **arguments) {
  const char *report = "report.json", *folder = ".";
  char weights[4096], data[4096], *end;
  double seconds = 600;
  int at, ending;
  FILE *file;
  for (at = 1; at < count; at += 2) {
    const char *flag = arguments[at], *value = arguments[at + 1];
    if (!value) return usage();
    if (!strcmp(flag, "-o")) report = value;
    else if (!strcmp(flag, "--folder")) folder = value;
    else if (!strcmp(flag, "--driver")) settings.driver = value;
    else if (!strcmp(flag, "--device")) settings.device = value;
    else if (strcmp(flag, "--seconds") || !((seconds = strtod(value, &end)) >= 0) || end == value || *end) return usage();
  }
  snprintf(weights, sizeof weights, "%s/NAME.weights", folder), snprintf(data, sizeof data, "%s/harness.data", folder);
  settings.weights_path = weights;
  found = (struct findings *)mmap(NULL, sizeof *found, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (found == MAP_FAILED || !open_bundle(data)) return 1;
  if (!(file = fopen(report, "a")) || fclose(file)) return fprintf(stderr, "cannot write \"%s\": %s\n", report, strerror(errno)), 1;
  setvbuf(stdout, NULL, _IONBF, 0);
  signal(SIGINT, SIG_IGN); /* Ctrl-C ends a stage, and the report is still written. */

  put("%s", REPORT_START);
  found->whole = found->length;
  ending = run_stage(describe_device);
  if (found->has_device && ending != SIGINT) ending = run_stage(check_and_time);
  deadline = seconds_now() + seconds;
  while (found->has_device && TASK_COUNT && ending != SIGINT && found->next_trial < TRIAL_PLACES && seconds_now() < deadline) {
    const uint64_t before = found->next_trial;
    if (!(ending = run_stage(tune)) || found->next_trial == before) break;
    found->failures += ending != SIGINT;
  }
  put_records();
  member("problems"), put_text(found->problems), put("}\n");
  if (!(file = fopen(report, "w")) || fputs(found->text, file) < 0 || fclose(file))
    return fprintf(stderr, "cannot write \"%s\": %s\n", report, strerror(errno)), 1;
  printf("wrote %s%s\n", report, found->has_device ? ", which --target and --tuning take" : "");
  return !found->is_right;
}
