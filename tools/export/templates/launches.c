/* ---- Setting a kernel's arguments and launching it, by itself or as part of a recording in the driver ---- */

/* Launches are recorded once they have not changed for so many runs, if there are at least so many of them in a row. */
#define STEADY_RUNS 2
#define LEAST_RECORDED 4

static void drop_recording(model *m, recording *r) {
  if (r->handle) m->recorder.release(r->handle);
  r->handle = NULL, r->first = r->end = 0;
}

/* Forgets memory that is about to be released: its handle may come back for other memory, and a recording holds it. */
static void forget(model *m, cl_mem memory) {
  int at, sequence;
  for (at = 0; at < ARGUMENTS; at++) {
    argument *known = &m->arguments[at];
    if (!known->is_set || memcmp(&known->value, &memory, sizeof memory)) continue;
    known->is_set = 0;
    for (sequence = 0; sequence < SEQUENCES; sequence++)
      if (m->recordings[sequence].first <= known->launch && known->launch < m->recordings[sequence].end)
        drop_recording(m, &m->recordings[sequence]);
  }
}

/* Starts on the arguments of a launch. Each `pass` sets the next. */
HELPER void begin(model *m, int launch, int first_argument) {
  launch_state *l = &m->launches[m->launch = launch];
  m->position = 0, l->first_argument = first_argument, l->steady_runs += l->steady_runs < STEADY_RUNS;
}

HELPER void pass(model *m, const void *value, size_t size) {
  launch_state *l = &m->launches[m->launch];
  const uint32_t position = m->position++;
  argument *known = &m->arguments[(uint32_t)l->first_argument + position];
  if (m->status || (known->is_set && !memcmp(&known->value, value, size))) return;
  check(m, m->cl.SetKernelArg(l->kernel, position, size, value), "set an argument");
  l->steady_runs = 0, known->launch = m->launch, known->is_set = size <= sizeof known->value && !m->status;
  if (known->is_set) memcpy(&known->value, value, size);
}

/* A work-group of size 0 is left to the driver. */
static int32_t enqueue_on(model *m, cl_queue queue, const launch_state *l, cl_event *event) {
  return m->cl.EnqueueNDRangeKernel(queue, l->kernel, l->rank, NULL, l->grid, l->group[0] ? l->group : NULL, 0, NULL, event);
}

static void enqueue_launch(model *m, int number) {
  if (m->status || !m->launches[number].rank) return;
  if (m->observer) m->observer(m, number);
  else check(m, enqueue_on(m, m->queue, &m->launches[number], NULL), "launch a kernel");
  m->launched++;
  if (m->max_queued && m->launched % m->max_queued == 0) (m->is_blocking ? m->cl.Finish : m->cl.Flush)(m->queue);
  else if (m->launched % 64 == 3) m->cl.Flush(m->queue); /* The device can then work while the rest are enqueued. */
}

/* Gives the present launch its grid. A model that replays leaves the rest to `submit`. */
HELPER void launch_3d(model *m, uint32_t rank, int64_t x, int64_t y, int64_t z, size_t group_x, size_t group_y,
                      size_t group_z) {
  launch_state *l = &m->launches[m->launch];
  if (l->grid[0] != (size_t)x || l->grid[1] != (size_t)y || l->grid[2] != (size_t)z) l->steady_runs = 0;
  l->rank = x > 0 && y > 0 && z > 0 ? rank : 0;
  l->grid[0] = (size_t)x, l->grid[1] = (size_t)y, l->grid[2] = (size_t)z;
  l->group[0] = group_x, l->group[1] = group_y, l->group[2] = group_z;
  if (!m->replays) enqueue_launch(m, m->launch);
}
HELPER void launch(model *m, int64_t items, size_t group) { launch_3d(m, 1, items, 1, 1, group, 1, 1); }

/* Returns a recording of some launches for a queue, or NULL. */
static cl_handle record(model *m, cl_queue queue, const launch_state *launches, int count) {
  const recorder_calls *r = &m->recorder;
  uint32_t last = 0, point = 0, waits = 0;
  int32_t code = 0;
  cl_handle handle = r->queue ? r->create_qcom(r->queue, &code) : r->create(1, &queue, NULL, &code);
  const launch_state *l;
  if (!handle) return NULL;
  for (l = launches; l < launches + count && !code; l++) {
    if (!l->rank) continue;
    /* Early revisions of Khronos's extension keep no order among commands, so each waits for the one before. */
    code = r->queue ? enqueue_on(m, r->queue, l, NULL)
                    : r->add(handle, NULL, NULL, l->kernel, l->rank, NULL, l->grid, l->group[0] ? l->group : NULL, waits,
                             waits ? &last : NULL, &point, NULL);
    last = point, waits = 1;
  }
  if (!r->end(handle) && !code) return handle;
  r->release(handle);
  return NULL;
}

/* Returns whether the driver took the recording. Some decline while its last replay is under way. */
static int replay(model *m, cl_queue queue, cl_handle handle) {
  const recorder_calls *r = &m->recorder;
  return !(r->queue ? r->enqueue_qcom(queue, handle, 0, NULL, 0, NULL, 0, NULL, 0, NULL, 0, NULL, NULL)
                    : r->enqueue(0, NULL, handle, 0, NULL, NULL));
}

/* Makes the launches of a sequence, and replays the longest stretch of them that is steady. So a launch that reads
 * another buffer in each run, as from a camera, does not keep the others from being recorded. */
HELPER void submit(model *m, int sequence, int first, int end) {
  recording *r = &m->recordings[sequence];
  int at, start = first, low = 0, high = 0;
  if (!m->replays) return;
  for (at = first; at < end; at++) {
    if (m->launches[at].steady_runs < STEADY_RUNS) start = at + 1;
    else if (at + 1 - start > high - low && at + 1 - start <= m->recorder.most) low = start, high = at + 1;
  }
  if (m->status || high - low < LEAST_RECORDED) low = high = 0;
  if (low != r->first || high != r->end) {
    drop_recording(m, r);
    r->first = low, r->end = high, r->handle = high ? record(m, m->queue, m->launches + low, high - low) : NULL;
  }
  for (at = first; at < end; at++) {
    if (at == r->first && r->handle && !m->status && replay(m, m->queue, r->handle)) at = r->end - 1;
    else enqueue_launch(m, at);
  }
}

HELPER double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Times short launches both ways. A recording must count rightly, and take at most 0.8 of the time. */
static int replays_faster(model *m, cl_queue queue, cl_handle kernel, cl_mem buffer) {
  enum { COUNT = 32, ROUNDS = 6 };
  launch_state launches[COUNT];
  double best[2] = {1e9, 1e9};
  int32_t counts[TEST_WORDS] = {0};
  int at, turn, is_right = 1;
  cl_handle handle;
  memset(launches, 0, sizeof launches);
  for (at = 0; at < COUNT; at++) launches[at].kernel = kernel, launches[at].rank = 1, launches[at].grid[0] = TEST_WORDS;
  if (!(handle = record(m, queue, launches, COUNT))) return 0;
  for (turn = 0; turn < 2 * ROUNDS; turn++) {
    double time = seconds_now();
    if (turn % 2) replay(m, queue, handle);
    else for (at = 0; at < COUNT; at++) enqueue_on(m, queue, &launches[at], NULL);
    m->cl.Finish(queue);
    if ((time = seconds_now() - time) < best[turn % 2]) best[turn % 2] = time;
  }
  m->recorder.release(handle);
  m->cl.EnqueueReadBuffer(queue, buffer, 1, 0, sizeof counts, counts, 0, NULL, NULL);
  for (at = 0; at < TEST_WORDS; at++) is_right &= counts[at] == 2 * ROUNDS * COUNT - 1;
  return is_right && best[1] < 0.8 * best[0];
}

/* Returns whether the driver can record launches. */
static int open_recorder(model *m) {
  recorder_calls *r = &m->recorder;
  int32_t code;
  if (has_extension(m, "cl_khr_command_buffer"))
    return r->most = INT32_MAX, load_extension(m, "clCreateCommandBufferKHR", &r->create) &&
           load_extension(m, "clCommandNDRangeKernelKHR", &r->add) && load_extension(m, "clFinalizeCommandBufferKHR", &r->end) &&
           load_extension(m, "clEnqueueCommandBufferKHR", &r->enqueue) && load_extension(m, "clReleaseCommandBufferKHR", &r->release);
  if (!has_extension(m, "cl_qcom_recordable_queues")) return 0;
  r->most = (int)limit(m, CL_QCOM_MOST_RECORDED);
  return load_extension(m, "clNewRecordingQCOM", &r->create_qcom) && load_extension(m, "clEndRecordingQCOM", &r->end) &&
         load_extension(m, "clEnqueueRecordingQCOM", &r->enqueue_qcom) && load_extension(m, "clReleaseRecordingQCOM", &r->release) &&
         (r->queue = m->cl.CreateCommandQueue(m->context, m->device, CL_QCOM_RECORDABLE, &code)) != NULL;
}

/* Streamed weights come between the launches, and a bound on the queue cuts them up, so neither is replayed. */
static void choose_replay(model *m, const NAME_options *options) {
  static const char *const source[] = {@COUNT@};
  static const program_spec count = {"count", "-cl-std=CL1.2", "replay", 1, source, 12, 0, -1};
  m->max_queued = (uint32_t)options->max_queued;
  if (options->replay == NAME_REPLAY_NEVER || m->max_queued || IS_STREAMED || LAUNCHES < LEAST_RECORDED) return;
  m->replays = open_recorder(m) &&
               (options->replay == NAME_REPLAY_ALWAYS || passes(m, m->folder, &count, replays_faster));
}
