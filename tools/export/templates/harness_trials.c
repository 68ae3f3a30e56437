/* ---- The stages that run single kernels on seeded data: to measure the device, and to tune ---- */

#define MOST_OPERANDS 128

typedef struct {
  size_t size, width, height;
  uint32_t texels;
  uint64_t type;
  double tolerance;
  int is_weight, is_result;
  blob seeded, own; /* It holds its own bytes if it has any, and else the seeded ones over and over. */
  cl_mem memory;
} operand;

typedef struct {
  const char *label;
  cl_handle program;
  launch_state launch;
  int count, rotated, takes_offsets; /* While it is timed, it reads the operand `rotated` from all over a pool. */
  uint32_t offset_position;
  size_t span;
  cl_mem status;
  operand operands[MOST_OPERANDS];
} trial;

/* Returns a device with no model on it, or NULL. */
static model *open_bare_device(void) {
  model *m = (model *)calloc(1, sizeof *m);
  if (!m) abort();
  doing("opening", "the device"), open_device(m, &settings);
  if (m->status) problem("there is no device", m->message);
  return m->status ? NULL : m;
}

/* Each operand starts elsewhere in the seeded bytes. */
static cl_mem filled(model *m, const operand *o, size_t size, size_t role, int is_own) {
  const blob from = is_own && o->own.size ? o->own : o->seeded;
  size_t at, start = from.bytes == o->own.bytes || !from.size ? 0 : 1009 * role * (o->type & 255) % from.size, length;
  char *data = (char *)calloc(size + 1, 1);
  cl_mem memory;
  if (!data) abort();
  for (at = 0; from.size && at < size; at += length, start = 0)
    memcpy(data + at, from.bytes + start, length = (size_t)least((int64_t)(from.size - start), (int64_t)(size - at)));
  memory = o->texels ? new_image(m, CL_READ_WRITE | CL_COPY_HOST, o->texels, o->width, o->height, data, NULL, 0)
                     : new_buffer(m, CL_READ_WRITE | CL_COPY_HOST, size, data);
  free(data);
  return memory;
}

static void set_argument(model *m, trial *t, uint32_t position, const void *value, size_t size) {
  if (!m->status) check(m, m->cl.SetKernelArg(t->launch.kernel, position, size, value), "set an argument");
}

/* Builds a trial, unless its program is given, and sets its arguments: operands, scalars, status, and then offsets. */
static void open_trial(model *m, words at, cl_handle program, trial *t) {
  const uint64_t zero = 0;
  program_spec spec = {NULL, NULL, NULL, 1, NULL, 12, 0, -1};
  operand status;
  const char *source;
  uint32_t position = 0;
  int32_t code = 0;
  blob scalars;
  int number;
  memset(t, 0, sizeof *t), memset(&status, 0, sizeof status);
  t->label = next_blob(&at).bytes, spec.name = next_blob(&at).bytes, spec.options = next_blob(&at).bytes;
  source = next_blob(&at).bytes, spec.source = &source;
  t->launch.rank = 1, t->launch.grid[0] = (size_t)(at[0] * at[1]), t->launch.group[0] = (size_t)at[1];
  t->takes_offsets = (int)at[2], status.size = 4 * (size_t)at[3], t->span = (size_t)at[4], t->rotated = -1, at += 5;
  scalars = next_blob(&at);
  if (*at > MOST_OPERANDS) fail(m, NAME_UNSUPPORTED, "the kernel has too many operands");
  doing("building", t->label);
  if (!m->status) t->program = program ? program : build(m, NULL, &spec);
  if (!m->status) t->launch.kernel = m->cl.CreateKernel(t->program, spec.name, &code);
  check(m, code, "make a kernel");
  for (; (uint64_t)t->count < *at && !m->status; t->count++) {
    operand *o = &t->operands[t->count];
    words own = item(at, (uint64_t)t->count);
    o->size = (size_t)own[0], o->texels = (uint32_t)own[1], o->width = (size_t)own[2], o->height = (size_t)own[3];
    o->type = own[4], own += 5, o->tolerance = next_real(&own), o->is_weight = (int)own[0], o->is_result = (int)own[1], own += 2;
    o->seeded = next_blob(&own), o->own = next_blob(&own), o->memory = filled(m, o, o->size, (size_t)t->count, 1);
    set_argument(m, t, position++, &o->memory, sizeof o->memory);
    if (o->is_weight && !o->texels && (t->rotated < 0 || o->size >= t->operands[t->rotated].size)) t->rotated = t->count;
  }
  for (; scalars.size; scalars.bytes += 4, scalars.size -= 4) set_argument(m, t, position++, scalars.bytes, 4);
  if (status.size) {
    t->status = filled(m, &status, status.size, 0, 0);
    set_argument(m, t, position++, &t->status, sizeof t->status), set_argument(m, t, position++, &zero, 4);
  }
  for (number = 0; t->takes_offsets && number < t->count + (status.size > 0); number++) {
    if (number == t->rotated) t->offset_position = position;
    if (number == t->count || !t->operands[number].texels) set_argument(m, t, position++, &zero, 8);
  }
  doing("running", t->label);
}

/* The caller releases the program, or keeps it. */
static void close_trial(model *m, trial *t) {
  m->cl.Finish(m->queue);
  while (t->count) release(m, &t->operands[--t->count].memory);
  release(m, &t->status);
  if (t->launch.kernel) m->cl.ReleaseKernel(t->launch.kernel);
  t->launch.kernel = NULL;
}

static void put_answer(model *m, words query) {
  words name = query + 2;
  size_t size = 0, at;
  char *answer;
  if (m->cl.GetDeviceInfo(m->device, (uint32_t)query[0], 0, NULL, &size) || (query[1] == 'n' && size != 4 && size != 8)) return;
  if (!(answer = (char *)calloc(size + 8, 1))) abort();
  if (!m->cl.GetDeviceInfo(m->device, (uint32_t)query[0], size, answer, NULL)) {
    put("%s\n  \"%s\": ", found->text[found->length - 1] == '{' ? "" : ",", next_blob(&name).bytes);
    if (query[1] == 't') put_text(answer);
    if (query[1] == 'n') put("%llu", (unsigned long long)device_number(m, m->device, (uint32_t)query[0]));
    if (query[1] == 'l') put("[");
    for (at = 0; query[1] == 'l' && at < size / sizeof at; at++) put("%s%.0f", at ? ", " : "", element(answer, 'u' << 8 | sizeof at, at));
    if (query[1] == 'l') put("]");
  }
  free(answer);
}

/* Returns the seconds of one launch among many that are enqueued together. */
static double seconds_of(model *m, const trial *t) {
  double best = 1e9;
  int launches = 1, round = -1, at;
  while (round < 5 && !m->status) {
    double time = seconds_now();
    for (at = 0; at < launches; at++) check(m, enqueue_on(m, m->queue, &t->launch, NULL), "launch a kernel");
    m->cl.Finish(m->queue), time = seconds_now() - time;
    if (!round && time < 0.03 && launches < 4096) launches *= 4;
    else if (round++ >= 0 && time / launches < best) best = time / launches; /* Some drivers still build in the first. */
  }
  return best;
}

static void describe_device(void) {
  static const char *const platform_queries[] = {"version", "name", "vendor"};
  static trial t;
  model *m = open_bare_device();
  cl_handle platform = NULL;
  char text[1100];
  uint64_t at;
  if (!m) return;
  identify(m, m->device, text, sizeof text), printf("device: %s\n", text);
  m->cl.GetDeviceInfo(m->device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
  member("platform");
  for (at = 0; at < 3; at++) {
    memset(text, 0, sizeof text), m->cl.GetPlatformInfo(platform, CL_PLATFORM_VERSION + (uint32_t)at, sizeof text - 1, text, NULL);
    put("%s\"%s\": ", at ? ", " : "{", platform_queries[at]), put_text(text);
  }
  put("}"), member("x86_vnni"), put(VNNI_TEST ? "true" : "false");
  member("x86_avx2"), put(AVX2_TEST ? "true" : "false");
  member("device"), put("{");
  for (at = 0; at < *section(QUERIES); at++) put_answer(m, item(section(QUERIES), at));
  put("}"), member("probes"), put("{");
  found->has_device = 1;
  for (at = 0; at < *section(PROBES); at++) {
    words probe = item(section(PROBES), at);
    const double work = next_real(&probe);
    double seconds;
    open_trial(m, probe, NULL, &t), seconds = seconds_of(m, &t);
    if (m->status) printf("the probe \"%s\" cannot run: %s\n", t.label, m->message);
    else put("%s\"%s\": %.6g", found->text[found->length - 1] == '{' ? "" : ", ", t.label, work / seconds);
    if (!m->status) printf("%s: %.3g a second\n", t.label, work / seconds);
    close_trial(m, &t), m->status = NAME_OK;
  }
  put("}");
}

/* Returns the microseconds of the quickest of a few launches. Each reads its weights from another place, since in the
 * whole model they would have left the cache. */
static double sample(model *m, trial *t, cl_mem pool, size_t pool_size) {
  enum { RUNS = 3 };
  static uint64_t cursor;
  cl_event events[RUNS] = {NULL};
  cl_mem parts[RUNS] = {NULL};
  double best = VERY_WRONG, us;
  int run;
  for (run = 0; run < RUNS && !m->status; run++) {
    if (pool && t->rotated >= 0 && t->operands[t->rotated].size <= pool_size) {
      size_t region[2];
      int32_t code = 0;
      region[1] = t->operands[t->rotated].size, region[0] = (size_t)(cursor = cursor + region[1] <= pool_size ? cursor : 0);
      if (t->takes_offsets) set_argument(m, t, t->offset_position, &cursor, 8);
      else parts[run] = m->cl.CreateSubBuffer(pool, 0, CL_REGION, region, &code);
      check(m, code, "make a sub-buffer");
      set_argument(m, t, (uint32_t)t->rotated, t->takes_offsets ? &pool : &parts[run], sizeof pool);
      cursor += (region[1] + 4095) / 4096 * 4096;
    }
    if (!m->status) check(m, enqueue_on(m, m->queue, &t->launch, &events[run]), "launch a kernel");
  }
  /* A GPU's driver may report a kernel's crash as an error, and then refuse all work until its process ends. */
  if (m->cl.Finish(m->queue)) _exit(1);
  for (run = RUNS; run--; release(m, &parts[run]))
    if (events[run] && (us = microseconds(events[run])) < best) best = us;
  return best > 1e-3 ? best : 1e-3;
}

/* Returns a trial's time over its rival's. They take turns, since a device's speed drifts. */
static double race(model *m, trial *own, trial *rival, cl_mem pool, size_t pool_size) {
  double ratios[3];
  int round;
  for (round = 0; round < 3; round++) {
    ratios[round] = sample(m, own, pool, pool_size), ratios[round] /= sample(m, rival, pool, pool_size);
    if (!round && ratios[0] > HOPELESS) return ratios[0];
  }
  return median(ratios, 3);
}

/* Runs two trials that have not run yet, and tells whether they give the same results. */
static int agree(model *m, const trial *own, const trial *reference) {
  int at, agrees = own->count == reference->count;
  check(m, enqueue_on(m, m->queue, &own->launch, NULL), "launch a kernel");
  check(m, enqueue_on(m, m->queue, &reference->launch, NULL), "launch a kernel");
  for (at = 0; at < own->count && agrees; at++) {
    const operand *o = &own->operands[at];
    char *actual, *expected;
    if (!o->is_result) continue;
    actual = read_back(m, o->memory, 0, o->size, o->width, o->height);
    expected = read_back(m, reference->operands[at].memory, 0, o->size, o->width, o->height);
    agrees = o->tolerance > 0 ? error_of(actual, expected, o->type, o->size / (o->type & 255), NULL) <= o->tolerance : !memcmp(actual, expected, o->size);
    free(actual), free(expected);
  }
  return agrees && !m->status;
}

/* A task has its problem, its launches in a run, the number of its trusted trials, and then the list of all. */
static words trials_of(uint64_t task) { return item(section(TASKS), task) + 4; }

/* The programs of each task's reference and of its best trial so far. */
static cl_handle references[TASK_COUNT + 1], leaders[TASK_COUNT + 1];

/* The first trusted trial that runs is the reference. Another takes the lead if it wins twice, and agrees with that. */
static void try_trial(model *m, uint64_t task, int number) {
  static trial own, rival;
  static cl_mem pool;
  static size_t pool_size;
  static uint64_t pool_type;
  task_state *state = &found->tasks[task];
  const words trials = trials_of(task);
  double ratio = 1, again;
  open_trial(m, item(trials, (uint64_t)number - 1), NULL, &own);
  if (!m->status && own.rotated >= 0 && own.span && (!pool || pool_type != own.operands[own.rotated].type || pool_size != own.span)) {
    release(m, &pool);
    pool = filled(m, &own.operands[own.rotated], pool_size = own.span, 0, 0), pool_type = own.operands[own.rotated].type;
  }
  if (!state->reference) {
    sample(m, &own, pool, pool_size), state->best_us = state->reference_us = sample(m, &own, pool, pool_size);
    if (!m->status) state->best = state->reference = number, leaders[task] = references[task] = own.program;
  } else if (!m->status) {
    open_trial(m, item(trials, (uint64_t)state->best - 1), leaders[task], &rival), leaders[task] = rival.program;
    doing("running", own.label), sample(m, &own, pool, pool_size);
    if ((ratio = race(m, &own, &rival, pool, pool_size)) < NOISE && (again = race(m, &own, &rival, pool, pool_size)) > ratio) ratio = again;
    close_trial(m, &rival);
  }
  if (ratio < NOISE && !m->status) {
    close_trial(m, &own), open_trial(m, item(trials, (uint64_t)number - 1), own.program, &own);
    open_trial(m, item(trials, (uint64_t)state->reference - 1), references[task], &rival), references[task] = rival.program;
    if (!m->status && agree(m, &own, &rival)) state->best = number, state->best_us *= ratio, leaders[task] = own.program;
    else if (!m->status) problem("a candidate's result differs from the default's", own.label), m->status = NAME_DRIVER_FAILED;
    close_trial(m, &rival);
  }
  close_trial(m, &own);
  if (own.program && own.program != leaders[task]) m->cl.ReleaseProgram(own.program);
  found->trials++, found->failures += m->status != NAME_OK, m->status = NAME_OK;
}

static double deadline;

/* Gives every task its first trial, then its second, and so on. It goes on from where an earlier process crashed. */
static void tune(void) {
  model *m = open_bare_device();
  if (m) start_profiling(m);
  if (m && m->status) problem("nothing can be tuned", m->message);
  while (m && !m->status && found->next_trial < TRIAL_PLACES && seconds_now() < deadline) {
    const uint64_t place = found->next_trial++, task = place % (TASK_COUNT + !TASK_COUNT), number = place / (TASK_COUNT + !TASK_COUNT) + 1;
    if (!task) printf("tuning: round %d\n", (int)number);
    if (number <= *trials_of(task) && (found->tasks[task].reference || number <= trials_of(task)[-1])) try_trial(m, task, (int)number);
  }
}

static void put_records(void) {
  double before = 0, after = 0;
  int task;
  member("records"), put("[");
  for (task = 0; task < TASK_COUNT; task++) {
    const task_state *state = &found->tasks[task];
    words at = item(section(TASKS), (uint64_t)task), best;
    const char *name = next_blob(&at).bytes;
    if (!state->best) continue;
    best = item(trials_of((uint64_t)task), (uint64_t)state->best - 1);
    put("%s\n  {\"problem\": %s, \"config\": %s, \"microseconds\": %.2f, \"default_microseconds\": %.2f}", before > 0 ? "," : "", name,
        next_blob(&best).bytes, state->best_us, state->reference_us);
    before += (double)*at * state->reference_us, after += (double)*at * state->best_us;
  }
  put("]"), member("trials"), put("%d", found->trials), member("failed_trials"), put("%d", found->failures);
  if (found->trials)
    printf("%d trials, %d failed; kernel time %.3f ms untuned, %.3f ms tuned\n", found->trials, found->failures, before / 1000, after / 1000);
}
