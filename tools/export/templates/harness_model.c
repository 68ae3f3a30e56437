/* ---- The stage that checks and times the whole model ---- */

#define TIMED_RUNS 5

/* There is one of these for each launch that the run made where it was exported. */
static struct seen { words expected; cl_event event; double error, times[TIMED_RUNS]; int chosen; } *seen;
static uint64_t seen_count, strayed_at; /* The run took another path at this launch, unless that is `seen_count`. */

static const char *label_of(uint64_t number) {
  words at = seen[number].expected + 2;
  return next_blob(&at).bytes;
}

/* Launches a kernel, and compares what it has written with the samples. */
static void launch_and_compare(model *m, int number) {
  const launch_state *l = &m->launches[number];
  const uint64_t step = m->launched;
  const char *key = program_specs[choice_specs[choices_of_launches[first_choices[number]]].program].key;
  words at = step < strayed_at ? seen[step].expected : NULL;
  uint64_t sample;
  if (!step) strayed_at = seen_count, at = seen_count ? seen[0].expected : NULL; /* Another plan is being tried. */
  if (at && strcmp(next_blob(&at).bytes, key)) strayed_at = step, at = NULL;
  doing("running", at ? label_of(step) : "a kernel");
  check(m, enqueue_on(m, m->queue, l, NULL), "launch a kernel");
  check(m, m->cl.Finish(m->queue), "finish a kernel");
  if (!at) return;
  seen[step].error = m->status ? VERY_WRONG : 0, seen[step].chosen = l->chosen, at += 3;
  for (sample = 0; sample < *at && !m->status; sample++) {
    words own = item(at, sample), data = own + 6; /* The argument and its type, then the part of it to read. */
    const blob places = next_blob(&data), values = next_blob(&data);
    cl_mem memory;
    char *actual;
    double error;
    memcpy(&memory, &m->arguments[(uint64_t)l->first_argument + own[0]].value, sizeof memory);
    actual = read_back(m, memory, (size_t)own[2], (size_t)own[3], (size_t)own[4], (size_t)own[5]);
    /* After a size that depends on data has come out otherwise, the samples may lie outside the memory. */
    error = m->status ? VERY_WRONG : error_of(actual, values.bytes, own[1], places.size / 4, places.bytes);
    if (error > seen[step].error) seen[step].error = error;
    m->status = NAME_OK;
    free(actual);
  }
}

static void launch_and_time(model *m, int number) {
  cl_event *event = m->launched < seen_count ? &seen[m->launched].event : NULL;
  if (event) microseconds(*event);
  check(m, enqueue_on(m, m->queue, &m->launches[number], event), "launch a kernel");
}

/* Runs on the stored inputs, from an empty state. Returns the seconds that it took, with the outputs read back. */
static double run_once(model *m, NAME_state *state, char **outputs) {
  NAME_input inputs[NAME_INPUTS + 1];
  NAME_tensor tensor;
  double start;
  int at;
  if (state) NAME_reset_state(state);
  for (at = 0; at < NAME_INPUTS; at++) {
    words own = item(section(INPUTS), (uint64_t)at);
    const blob shape = next_blob(&own), data = next_blob(&own);
    if (NAME_set_shape(m, at, (int)(shape.size / 8), (const int64_t *)(const void *)shape.bytes)) return 0;
    inputs[at].data = data.bytes, inputs[at].bytes = data.size;
  }
  start = seconds_now();
  NAME_run(m, state, inputs, NULL);
  for (at = 0; at < NAME_OUTPUTS && !m->status && !NAME_describe_output(m, at, &tensor); at++) {
    if (!(outputs[at] = (char *)realloc(outputs[at], tensor.bytes + 1))) abort();
    NAME_read_output(m, at, outputs[at], tensor.bytes);
  }
  return seconds_now() - start;
}

/* Returns whether each output is within its tolerance. With a name, that member of the report lists them. */
static int outputs_are_right(model *m, char **outputs, const char *name) {
  int at, are_right = 1;
  if (m->status) return 0;
  if (name) member(name), put("[");
  for (at = 0; at < NAME_OUTPUTS; at++) {
    words own = item(section(OUTPUTS), (uint64_t)at);
    const NAME_tensor *tensor = &m->ports[public_ports[NAME_INPUTS + at]];
    const uint64_t type = *own++;
    const double tolerance = next_real(&own);
    const blob expected = next_blob(&own);
    const double error = tensor->bytes != expected.size ? VERY_WRONG : error_of(outputs[at], expected.bytes, type, expected.size / (type & 255), NULL);
    are_right &= error <= tolerance;
    if (!name) continue;
    put("%s\n  {\"name\": ", at ? "," : ""), put_text(tensor->name), put(", \"error\": %.3g, \"tolerance\": %.3g}", error, tolerance);
    if (tensor->bytes != expected.size) printf("output \"%s\" is WRONG: it has another shape\n", tensor->name);
    else printf("output \"%s\" is %s: off by %.2g, where %.2g passes\n", tensor->name, error <= tolerance ? "right" : "WRONG", error, tolerance);
  }
  if (name) put("]");
  return are_right;
}

/* Rounding errors grow slowly from kernel to kernel, so a jump counts for more than a small excess. */
static void blame_a_kernel(double tolerance) {
  uint64_t at, first = strayed_at;
  double before = 0;
  for (at = 0; at < strayed_at && !(seen[at].error > tolerance && seen[at].error > 8 * before); at++) {
    if (seen[at].error > tolerance && first == strayed_at) first = at;
    if (seen[at].error > before) before = seen[at].error;
  }
  if (at < strayed_at) first = at;
  if (first == seen_count) {
    printf("no kernel's samples differ by more than %.2g\n", tolerance);
    return;
  }
  member("first_wrong_kernel"), put("{\"launch\": %d, \"kernel\": %s}", (int)first, label_of(first));
  printf("the first kernel that differs is that of launch %d, %s", (int)first, label_of(first));
  printf(first < strayed_at ? ": off by %.2g\n" : ": the run took another path there\n", seen[first].error);
}

static void time_kernels(model *m, NAME_state *state, char **outputs) {
  double total = 0;
  uint64_t at;
  int run;
  start_profiling(m);
  m->observer = launch_and_time;
  for (run = 0; run < TIMED_RUNS && !m->status; run++) {
    doing("timing", "the kernels"), run_once(m, state, outputs);
    for (at = 0; at < seen_count; at++) seen[at].times[run] = microseconds(seen[at].event), seen[at].event = NULL;
  }
  member("kernels"), put("[");
  printf("%6s %10s %9s %9s  kernel\n", "launch", "us", "GFLOP/s", "off by");
  for (at = 0; at < strayed_at; at++) {
    const double us = median(seen[at].times, TIMED_RUNS), flops = (double)seen[at].expected[4];
    const int has_samples = seen[at].expected[5] > 0;
    char error[20];
    snprintf(error, sizeof error, "%.2g", seen[at].error);
    put("%s\n  {\"kernel\": %s, \"us\": %.2f, \"flops\": %.0f, \"error\": %s, \"choice\": %d}", at ? "," : "", label_of(at), us,
        flops, has_samples ? error : "null", seen[at].chosen);
    printf("%6d %10.1f %9.1f %9s  %.70s\n", (int)at, us, us > 0 ? flops / us / 1000 : 0, has_samples ? error : "unchecked", label_of(at));
    total += us;
  }
  put("]");
  printf("%6s %10.1f\n", "all", total);
}

static void time_runs(model *m, NAME_state *state, char **outputs, const char *name, const char *manner) {
  double times[101], total = 0;
  int run, count = 0;
  for (run = -STEADY_RUNS - 1; count < 101 && (count < 5 || total < 2) && !m->status; run++) {
    doing("timing a run", manner), times[count] = run_once(m, state, outputs);
    if (run >= 0) total += times[count++];
  }
  if (m->status) return;
  member(name), put("%.1f", 1e6 * median(times, count));
  printf("a run takes %.3f ms %s\n", 1e3 * median(times, count), manner);
}

static void check_and_time(void) {
  char *outputs[NAME_OUTPUTS] = {NULL};
  words launches = section(EXPECTED_LAUNCHES);
  const double tolerance = next_real(&launches);
  NAME_state *state = NULL;
  model *m;
  uint64_t at;
  int can_replay;
  strayed_at = seen_count = *launches++;
  if (!(seen = (struct seen *)calloc((size_t)seen_count + 1, sizeof *seen))) abort();
  for (at = 0; at < seen_count; at++, launches += 1 + *launches) seen[at].expected = launches + 1;
  settings.replay = NAME_REPLAY_ALWAYS;
  doing("building", "the model's kernels"), alarm(6 * STEP_SECONDS);
  if (NAME_create(&settings, &m) || (CARRIED && NAME_create_state(m, &state))) {
    problem("the model cannot start", NAME_message(m));
    return;
  }
  member("warning"), put_text(m->warning);
  if (*m->warning) printf("warning: %s\n", m->warning);
  can_replay = m->replays, m->replays = 0, m->observer = launch_and_compare;
  run_once(m, state, outputs);
  if (m->status) problem("the run failed", m->message);
  if (!(found->is_right = outputs_are_right(m, outputs, "outputs"))) blame_a_kernel(tolerance);
  if (m->status) return;
  m->observer = NULL;
  time_runs(m, state, outputs, "run_us", "launch by launch");
  if (can_replay && !m->status) {
    m->replays = 1;
    time_runs(m, state, outputs, "replayed_run_us", "when it is replayed");
    if (found->is_right && !outputs_are_right(m, outputs, NULL)) problem("a replayed run is wrong", "use NAME_REPLAY_NEVER"), found->is_right = 0;
    m->replays = 0;
  }
  if (!m->status) time_kernels(m, state, outputs);
  if (m->status) problem("a timed run failed", m->message);
}

