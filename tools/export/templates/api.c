/* ---- The calls that the header declares ---- */

typedef struct {
  block memory, spare; /* A plan that does not work in place writes to the spare, and the two then change places. */
  NAME_tensor held;
  size_t element; /* The bytes of one element, once it has held any. */
  int is_held, swaps;
} carried;

struct NAME_state {
  model *owner;
  carried each[CARRIED + 1];
  block scratch; /* A selection passes each tensor through here. */
};

static size_t elements_of(const NAME_tensor *tensor) {
  size_t count = 1;
  int axis;
  for (axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
  return count;
}

static void commit(model *m, NAME_state *state) {
  int at;
  for (at = 0; at < CARRIED; at++) {
    const carried_spec *spec = &carried_specs[at];
    carried *each = &state->each[at];
    const block present = each->memory;
    each->held = m->ports[m->is_unchanged[spec->output] ? spec->input : spec->output];
    each->is_held = 1;
    if (each->held.bytes) each->element = each->held.bytes / elements_of(&each->held);
    if (each->swaps) each->memory = each->spare, each->spare = present;
  }
}

/* Takes back what a run that failed has written in place. A journal that it did not get to has offsets of -1. */
static void undo(model *m, NAME_state *state) {
  const char zero = 0;
  int at;
  for (at = 0; at < CARRIED; at++) {
    const carried_spec *spec = &carried_specs[at];
    const block *memory = &state->each[at].memory;
    const size_t held = m->ports[spec->input].bytes;
    size_t runs, run, length, element;
    if (spec->grows && memory->size > held)
      m->cl.EnqueueFillBuffer(m->queue, memory->memory, &zero, 1, held, memory->size - held, 0, NULL, NULL);
    if (spec->journal < 0 || !m->ports[spec->journal].bytes) continue;
    element = held / elements_of(&m->ports[spec->input]);
    runs = m->ports[spec->journal + 1].bytes / 4, length = m->ports[spec->journal].bytes / runs;
    for (run = 0; run < runs; run++) {
      int32_t offset = -1;
      m->cl.EnqueueReadBuffer(m->queue, m->slots[spec->journal + 1].own.memory, 1, 4 * run, 4, &offset, 0, NULL, NULL);
      if (offset < 0) break;
      m->cl.EnqueueCopyBuffer(m->queue, m->slots[spec->journal].own.memory, memory->memory, run * length,
                              (size_t)offset * element, length, 0, NULL, NULL);
    }
  }
}

/* Waits for all runs. The state of the last one then moves on, or else stays as it was. */
static void finish(model *m) {
  NAME_state *state = m->uncommitted;
  m->uncommitted = NULL;
  settle(m);
  if (m->status) m->has_run = 0;
  if (state) (m->status ? undo : commit)(m, state);
}

/* Starts a call. Returns whether it can go on: not if an earlier run turns out to have gone wrong. */
static int enter(model *m) {
  if (!m || !m->is_ready) return 0;
  m->status = NAME_OK, m->message[0] = 0;
  if (m->uncommitted || failed_check(m) >= 0) finish(m);
  return !m->status;
}

static NAME_status status_of(const model *m) { return m ? m->status : NAME_BAD_ARGUMENT; }

/* Returns the slot of an input or an output, or -1. */
static int port_of(model *m, int number, int is_output) {
  if (!enter(m)) return -1;
  if (number >= 0 && number < (is_output ? (int)NAME_OUTPUTS : (int)NAME_INPUTS))
    return public_ports[number + is_output * NAME_INPUTS];
  fail(m, NAME_BAD_ARGUMENT, "the model has no %s %d", is_output ? "output" : "input", number);
  return -1;
}

NAME_status NAME_create(const NAME_options *options, NAME_model **result) {
  model *m;
  int at;
  if (!result) return NAME_BAD_ARGUMENT;
  if (!(m = *result = (model *)calloc(1, sizeof *m))) return NAME_NO_MEMORY;
  m->entropy = (uint32_t)time(NULL) * 2654435761u ^ (uint32_t)getpid() ^ (uint32_t)(uintptr_t)m;
  for (at = 0; at < SLOTS; at++) m->slots[at].used = &m->slots[at].own;
  for (at = 0; at < PORTS; at++) {
    m->ports[at].name = port_specs[at].name, m->ports[at].type = port_specs[at].type;
    m->ports[at].rank = port_specs[at].rank;
    memcpy(m->ports[at].shape, port_specs[at].shape, sizeof port_specs[at].shape);
  }
  if (!options) {
    fail(m, NAME_BAD_ARGUMENT, "the options are missing");
    return m->status;
  }
  open_weights(m, options);
  if (options->replay < NAME_REPLAY_IF_FASTER || options->replay > NAME_REPLAY_NEVER || options->max_queued < 0)
    fail(m, NAME_BAD_ARGUMENT, "the options have an invalid replay or max_queued");
  if (!m->status) open_device(m, options);
  if (!m->status) check_device(m), m->tallest = (size_t)limit(m, CL_DEVICE_IMAGE_HEIGHT);
  if (!m->status) open_cache(m, options->cache_folder);
  if (SEQUENCES == 1) choose_kernels(m, 0, LAUNCHES); /* Of several sequences, each is built when a run first takes it. */
  if (!m->status) choose_replay(m, options);
  if (!m->status) upload_weights(m);
  if (!m->status && m->mapping) munmap(m->mapping, WEIGHT_BYTES), m->mapping = NULL;
  m->is_ready = !m->status;
  return m->status;
}

void NAME_destroy(NAME_model *m) {
  int at;
  if (!m) return;
  if (m->queue) m->cl.Finish(m->queue);
  for (at = 0; at < SEQUENCES; at++) drop_recording(m, &m->recordings[at]);
  if (m->recorder.queue) m->cl.ReleaseCommandQueue(m->recorder.queue);
  for (at = 0; at < LAUNCHES; at++)
    if (m->launches[at].kernel) m->cl.ReleaseKernel(m->launches[at].kernel);
  for (at = 0; at < PROGRAMS; at++)
    if (m->programs[at]) m->cl.ReleaseProgram(m->programs[at]);
  drop_views(m);
  for (at = 0; at < BLOCKS; at++) release(m, &m->blocks[at].memory);
  for (at = 0; at < CHECKS; at++) release(m, &m->status_buffers[at]);
  for (at = 0; at < WEIGHTS; at++) release(m, &m->weights[at]);
  for (at = 0; at < SLOTS; at++) release(m, &m->slots[at].own.memory), release(m, &m->slots[at].bound.memory);
  if (m->queue) m->cl.ReleaseCommandQueue(m->queue);
  if (m->context) m->cl.ReleaseContext(m->context);
  if (m->mapping) munmap(m->mapping, WEIGHT_BYTES);
  free(m->copy);
  free(m->folder);
  if (m->library) dlclose(m->library);
  free(m);
}

const char *NAME_message(const NAME_model *m) { return m ? m->message : "there is no model"; }
const char *NAME_warning(const NAME_model *m) { return m ? m->warning : ""; }
struct _cl_command_queue *NAME_queue(const NAME_model *m) { return m ? m->queue : NULL; }
struct _cl_context *NAME_context(const NAME_model *m) { return m ? m->context : NULL; }

NAME_status NAME_set_shape(NAME_model *m, int input, int rank, const int64_t *shape) {
  const int port = port_of(m, input, 0);
  int axis;
  if (port < 0) return status_of(m);
  if (rank != m->ports[port].rank || (rank && !shape))
    fail(m, NAME_BAD_ARGUMENT, "\"%s\" needs a shape of %d axes", m->ports[port].name, m->ports[port].rank);
  for (axis = 0; axis < rank && !m->status; axis++)
    if (shape[axis] < 0 || shape[axis] > INT32_MAX)
      fail(m, NAME_OUT_OF_RANGE, "an axis cannot have the size %lld", (long long)shape[axis]);
  for (axis = 0; axis < rank && !m->status; axis++) m->ports[port].shape[axis] = shape[axis];
  m->is_described = m->has_run = 0;
  return m->status;
}

/* Gives the state's inputs the shapes that it holds. One that is fresh has no rows. */
static void shape_state(model *m, const NAME_state *state) {
  int at;
  for (at = 0; at < CARRIED; at++) {
    const carried_spec *spec = &carried_specs[at];
    const int is_held = state && state->each[at].is_held;
    m->is_fresh[spec->input] = is_held ? 0 : spec->axis + 2;
    if (is_held) memcpy(m->ports[spec->input].shape, state->each[at].held.shape, sizeof m->ports->shape);
    else if (spec->axis >= 0) m->ports[spec->input].shape[spec->axis] = 0;
  }
}

static void refuse_shapes(model *m, const NAME_state *state) {
  char text[500] = "";
  size_t length = 0;
  int at, axis;
  for (at = 0; at < NAME_INPUTS; at++)
    for (axis = 0; axis < m->ports[public_ports[at]].rank && length < sizeof text - 32; axis++)
      length += (size_t)snprintf(text + length, sizeof text - length, "%s%lld", axis ? "x" : length ? ", " : "",
                                 (long long)m->ports[public_ports[at]].shape[axis]);
  if (state) snprintf(text + length, sizeof text - length, " after %d rows", (int)NAME_state_rows(state));
  fail(m, NAME_OUT_OF_RANGE, "the model was not compiled for the shapes %s, but for %s", text, SERVED);
}

static NAME_status describe_port(model *m, int port, NAME_tensor *tensor) {
  int at;
  if (port < 0) return status_of(m);
  if (!tensor) fail(m, NAME_BAD_ARGUMENT, "there is no tensor to fill in");
  if (!m->is_described) shape_state(m, NULL);
  for (at = 0; at < PLANS && !m->is_described; at++) m->is_described = plans[at].fits(m);
  if (!tensor) return m->status;
  *tensor = m->ports[port];
  if (!m->is_described) {
    tensor->bytes = tensor->image_width = tensor->image_height = 0;
    if (port >= PLAN_INPUTS) memcpy(tensor->shape, port_specs[port].shape, sizeof tensor->shape);
  }
  return m->status;
}

NAME_status NAME_describe_input(NAME_model *m, int input, NAME_tensor *tensor) {
  return describe_port(m, port_of(m, input, 0), tensor);
}

NAME_status NAME_describe_output(NAME_model *m, int output, NAME_tensor *tensor) {
  return describe_port(m, port_of(m, output, 1), tensor);
}

NAME_status NAME_to_frame(NAME_model *m, int input, float *points, size_t count) {
  const int port = port_of(m, input, 0);
  const picture_spec *picture;
  int64_t size[2], room[2];
  size_t at;
  int axis;
  if (port < 0) return status_of(m);
  picture = &picture_specs[port];
  if (!picture->fit || (count && !points)) fail(m, NAME_BAD_ARGUMENT, "this needs an input that takes frames, and some points");
  for (axis = 0; axis < 2 && !m->status; axis++) {
    const int64_t extent = m->ports[port].shape[picture->is_batched + axis];
    size[axis] = picture->size[axis] ? picture->size[axis] : picture->has_chroma && !axis ? extent / 3 * 2 : extent;
    room[axis] = picture->input_size[axis] ? picture->input_size[axis] : size[axis];
    if (size[axis] <= 0) fail(m, NAME_BAD_ARGUMENT, "set the shape of \"%s\" first", m->ports[port].name);
  }
  for (axis = 0; axis < 2 && !m->status; axis++) {
    const int64_t scaled = greatest((size[axis] * room[!axis] * 2 + size[!axis]) / (size[!axis] * 2), 1);
    const int64_t length = picture->fit == STRETCH_FIT ? room[axis] : (picture->fit == CROP_FIT ? greatest : least)(room[axis], scaled);
    for (at = !axis; at < 2 * count; at += 2)
      points[at] = (float)((points[at] - (double)((room[axis] - length) / 2)) * ((double)size[axis] / (double)length));
  }
  return m->status;
}

static size_t memory_number(int32_t (*ask)(cl_mem, CL_INFO), cl_mem memory, uint32_t query) {
  size_t number = 0;
  ask(memory, query, sizeof number, &number, NULL);
  return number;
}

static NAME_status bind_port(model *m, int port, cl_mem memory) {
  block *bound;
  if (port < 0) return status_of(m);
  if (memory == m->slots[port].bound.memory) return m->status;
  if (memory) {
    const uint32_t texels = port_specs[port].texels;
    uint32_t type = 0;
    uint64_t flags = 0;
    cl_format format = {0, 0};
    cl_context context = NULL;
    m->cl.GetMemObjectInfo(memory, CL_MEM_TYPE, sizeof type, &type, NULL);
    m->cl.GetMemObjectInfo(memory, CL_MEM_CONTEXT, sizeof context, &context, NULL);
    if (type == CL_IMAGE_2D) m->cl.GetImageInfo(memory, CL_IMAGE_FORMAT, sizeof format, &format, NULL);
    if (context != m->context) fail(m, NAME_BAD_ARGUMENT, "the memory belongs to another OpenCL context");
    m->cl.GetMemObjectInfo(memory, CL_MEM_FLAGS, sizeof flags, &flags, NULL);
    if (port >= PLAN_INPUTS && flags & CL_READ_ONLY) fail(m, NAME_BAD_ARGUMENT, "the memory for an output is read-only");
    if (texels ? format.order != CL_RGBA || format.type != texels : type != CL_BUFFER)
      fail(m, NAME_BAD_ARGUMENT, "\"%s\" needs %s", port_specs[port].name,
           !texels ? "a buffer" : texels == CL_FLOAT32 ? "an RGBA image of floats"
           : texels == CL_FLOAT16 ? "an RGBA image of halves" : "an RGBA image of normalised bytes");
    if (m->status) return m->status;
    m->cl.RetainMemObject(memory);
  }
  bound = &m->slots[port].bound;
  m->slots[port].used = &m->slots[port].own, m->has_run = 0;
  release(m, &bound->memory);
  if (!(bound->memory = memory)) return m->status;
  m->slots[port].is_external = is_external(m, memory);
  bound->size = memory_number(m->cl.GetMemObjectInfo, memory, CL_MEM_SIZE);
  if (port_specs[port].texels) {
    bound->width = memory_number(m->cl.GetImageInfo, memory, CL_IMAGE_WIDTH);
    bound->height = memory_number(m->cl.GetImageInfo, memory, CL_IMAGE_HEIGHT);
  }
  return m->status;
}

NAME_status NAME_bind_input(NAME_model *m, int input, struct _cl_mem *memory) {
  return bind_port(m, port_of(m, input, 0), memory);
}

NAME_status NAME_bind_output(NAME_model *m, int output, struct _cl_mem *memory) {
  return bind_port(m, port_of(m, output, 1), memory);
}

/* Starts to copy a port from the host or to it: one of `from` and `to` is given. */
static void transfer(model *m, int port, const void *from, void *to, size_t bytes) {
  const NAME_tensor *tensor = &m->ports[port];
  const cl_mem memory = m->slots[port].used->memory;
  size_t origin[3] = {0, 0, 0}, region[3] = {0, 0, 1};
  int32_t code;
  if (bytes < tensor->bytes)
    fail(m, NAME_BAD_ARGUMENT, "\"%s\" takes %llu bytes, and is given %llu", tensor->name,
         (unsigned long long)tensor->bytes, (unsigned long long)bytes);
  if (m->status || !tensor->bytes) return;
  region[0] = tensor->image_width, region[1] = tensor->image_height;
  if (region[0] && from) code = m->cl.EnqueueWriteImage(m->queue, memory, 0, origin, region, 0, 0, from, 0, NULL, NULL);
  else if (region[0]) code = m->cl.EnqueueReadImage(m->queue, memory, 0, origin, region, 0, 0, to, 0, NULL, NULL);
  else if (from) code = m->cl.EnqueueWriteBuffer(m->queue, memory, 0, 0, tensor->bytes, from, 0, NULL, NULL);
  else code = m->cl.EnqueueReadBuffer(m->queue, memory, 0, 0, tensor->bytes, to, 0, NULL, NULL);
  check(m, code, "copy a tensor");
}

/* Gives each port its memory, and starts to copy the inputs. */
static void connect_ports(model *m, const NAME_input *inputs, const NAME_output *outputs) {
  int at;
  for (at = 0; at < NAME_INPUTS + NAME_OUTPUTS; at++) {
    const int port = public_ports[at], is_input = at < NAME_INPUTS;
    const NAME_tensor *tensor = &m->ports[port];
    const int is_on_host = is_input ? inputs && inputs[at].data : outputs && outputs[at - NAME_INPUTS].data;
    slot *s = &m->slots[port];
    s->used = is_on_host || !s->bound.memory ? &s->own : &s->bound;
    if (is_input && tensor->bytes && !is_on_host && !s->bound.memory)
      fail(m, NAME_BAD_ARGUMENT, "the input \"%s\" has no data, and no memory is bound to it", tensor->name);
    if (!is_input && is_on_host && outputs[at - NAME_INPUTS].bytes < tensor->bytes) transfer(m, port, NULL, NULL, outputs[at - NAME_INPUTS].bytes);
    if (tensor->image_width) image_room(m, port, (int64_t)tensor->image_width, (int64_t)tensor->image_height);
    else room(m, port, (int64_t)tensor->bytes, 0);
    if (is_input && is_on_host) transfer(m, port, inputs[at].data, NULL, inputs[at].bytes);
  }
}

static void clear_from(model *m, const block *memory, size_t start) {
  const unsigned char zero = 0;
  if (!m->status && start < memory->size)
    check(m, m->cl.EnqueueFillBuffer(m->queue, memory->memory, &zero, 1, start, memory->size - start, 0, NULL, NULL),
          "clear the state");
}

/* Returns the bytes that a tensor of the state needs for the present run. Its spare needs as many as the output. */
static size_t needed_by(model *m, const carried_spec *spec, carried *each) {
  const size_t before = m->ports[spec->input].bytes, after = m->ports[spec->output].bytes;
  each->swaps = before && after && !m->in_place[spec->output];
  return each->swaps || before > after ? before : after;
}

/* Returns how many times its need each tensor of a state may take, beside the temporaries of the present run. */
static double affordable(model *m, NAME_state *state) {
  const int64_t room = greatest(0, MEMORY_BUDGET - m->needed_bytes);
  int64_t needed = 0, held = (int64_t)state->scratch.size;
  int at;
  for (at = 0; at < CARRIED; at++) {
    carried *each = &state->each[at];
    const int64_t own = (int64_t)needed_by(m, &carried_specs[at], each);
    const int64_t spare = each->swaps ? (int64_t)m->ports[carried_specs[at].output].bytes : 0;
    needed += own + spare, held += greatest(own, (int64_t)each->memory.size) + greatest(spare, (int64_t)each->spare.size);
  }
  if (MEMORY_BUDGET < 0 || !needed) return CACHE_ROWS;
  if (needed > room)
    fail(m, NAME_NO_MEMORY, "the state needs %lld bytes for this run, and memory_budget leaves it %lld: reset or truncate it",
         (long long)needed, (long long)room);
  else if (held > room) release(m, &state->scratch.memory), state->scratch.size = 0;
  return (double)room / (double)needed;
}

/* Gives a block `size` bytes or more, and at most `most`. If it has to move, it takes `roomy`. */
static void fit_block(model *m, block *b, size_t size, double roomy, double most, size_t kept) {
  if (!m->status && MEMORY_BUDGET >= 0 && (double)b->size > most) b->size = 0;
  if (!size && !b->size) release(m, &b->memory);
  grow(m, b, size, (size_t)(roomy < most ? roomy : most), kept);
}

/* A cache has room for more rows. Those are zero, since masked rows are read. */
static void lend(model *m, NAME_state *state) {
  const unsigned char unwritten = 255;
  const double most = affordable(m, state);
  int at;
  m->state_bytes = (int64_t)state->scratch.size;
  for (at = 0; at < CARRIED; at++) {
    const carried_spec *spec = &carried_specs[at];
    carried *each = &state->each[at];
    const size_t before = m->ports[spec->input].bytes, after = m->ports[spec->output].bytes, old = each->memory.size;
    const double rows = spec->grows && after ? (double)m->ports[spec->output].shape[spec->axis] : 0;
    const double factor = !rows ? 1 : rows * CACHE_FACTOR < CACHE_ROWS ? CACHE_ROWS / rows : CACHE_FACTOR;
    const size_t kept = each->is_held ? before : 0;
    size_t size = needed_by(m, spec, each);
    fit_block(m, &each->memory, size, (double)size * factor, (double)size * most, kept);
    size = each->swaps ? after : 0;
    fit_block(m, &each->spare, size, 0, (double)size * most, 0);
    m->state_bytes += (int64_t)(each->memory.size + each->spare.size);
    if (!each->is_held || each->memory.size != old) clear_from(m, &each->memory, kept);
    m->slots[spec->input].used = &each->memory;
    m->slots[spec->output].used = each->swaps ? &each->spare : &each->memory;
    if (spec->journal < 0 || !(size = m->ports[spec->journal + 1].bytes) || !m->running->may_stop_early) continue;
    room(m, spec->journal + 1, (int64_t)size, 0);
    if (!m->status)
      check(m, m->cl.EnqueueFillBuffer(m->queue, m->slots[spec->journal + 1].own.memory, &unwritten, 1, 0, size, 0, NULL, NULL),
            "clear a journal");
  }
}

/* Enqueues the first plan that serves the shapes, and the sizes that the run computes. */
static void start(model *m, NAME_state *state, const NAME_input *inputs, const NAME_output *outputs) {
  static const NAME_input none[NAME_INPUTS + 1] = {{NULL, 0}};
  const uint32_t draws = m->draws;
  int at, is_served = 0;
  if (CARRIED ? !state || state->owner != m : state != NULL)
    fail(m, NAME_BAD_ARGUMENT, CARRIED ? "the model needs a state of its own" : "the model has no state");
  if (m->status) return;
  m->given = inputs ? inputs : none;
  shape_state(m, state);
  for (at = 0; at < PLANS && (!is_served || m->status == NAME_OUT_OF_RANGE); at++) {
    if (!plans[at].fits(m)) continue;
    is_served = 1, m->status = NAME_OK, m->draws = draws, m->launched = 0, m->running = &plans[at];
    connect_ports(m, inputs, outputs);
    if (state) lend(m, state);
    if (m->status) break;
    hand_over(m, m->acquire);
    plans[at].run(m);
    hand_over(m, m->give_back);
    fetch_words(m);
    m->uncommitted = state;
    if (m->status) finish(m);
  }
  if (!is_served) refuse_shapes(m, state);
  m->given = NULL, m->is_described = m->has_run = !m->status;
}

NAME_status NAME_run(NAME_model *m, NAME_state *state, const NAME_input *inputs, const NAME_output *outputs) {
  int at;
  if (!enter(m)) return status_of(m);
  m->is_blocking = 1;
  start(m, state, inputs, outputs);
  m->is_blocking = 0;
  for (at = 0; outputs && at < NAME_OUTPUTS; at++)
    if (outputs[at].data) transfer(m, public_ports[NAME_INPUTS + at], NULL, outputs[at].data, outputs[at].bytes);
  finish(m);
  return m->status;
}

NAME_status NAME_wait(NAME_model *m) {
  if (enter(m)) finish(m);
  return status_of(m);
}

NAME_status NAME_read_output(NAME_model *m, int output, void *data, size_t bytes) {
  const int port = port_of(m, output, 1);
  if (port < 0) return status_of(m);
  if (!m->has_run)
    fail(m, NAME_BAD_ARGUMENT, "no run has given \"%s\" since shapes or memory were set", m->ports[port].name);
  transfer(m, port, NULL, data, data ? bytes : 0);
  finish(m);
  return m->status;
}

NAME_status NAME_enqueue(NAME_model *m, NAME_state *state, unsigned count, struct _cl_event *const *wait_for,
                         struct _cl_event **done) {
  if (done) *done = NULL;
  if (!enter(m)) return status_of(m);
  if (count) check(m, m->cl.EnqueueBarrierWithWaitList(m->queue, count, wait_for, NULL), "wait for the events");
  start(m, state, NULL, NULL);
  if (done && !m->status) check(m, m->cl.EnqueueMarkerWithWaitList(m->queue, 0, NULL, done), "make an event");
  m->cl.Flush(m->queue);
  if (m->uncommitted && !m->running->checks) commit(m, state), m->uncommitted = NULL;
  return m->status;
}
