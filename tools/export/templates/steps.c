/* ---- What the plans are written in ---- */

HELPER int64_t quotient(int64_t dividend, int64_t divisor) {
  if (!divisor) return dividend;
  return dividend / divisor - (dividend % divisor != 0 && (dividend < 0) != (divisor < 0));
}
HELPER int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
HELPER int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void release(model *m, cl_mem *memory) {
  if (!*memory) return;
  forget(m, *memory);
  m->cl.ReleaseMemObject(*memory);
  *memory = NULL;
}

/* NVIDIA's driver crashes unless sub-buffers that overlap are idle, and released newest first. */
static void drop_views(model *m) {
  if (m->view_count) m->cl.Finish(m->queue);
  while (m->view_count) release(m, &m->views[m->view_order[--m->view_count]]);
}

/* Gives a buffer at least `size` bytes. If it has to grow, it takes `roomy`, and its first `kept` bytes move along. */
HELPER void grow(model *m, block *b, size_t size, size_t roomy, size_t kept) {
  cl_mem larger;
  if (m->status || size <= b->size) return;
  if (!kept) release(m, &b->memory), b->size = 0;
  if (roomy < size || roomy > limit(m, CL_DEVICE_ALLOCATION)) roomy = size;
  if (!(larger = new_buffer(m, CL_READ_WRITE, roomy, NULL))) return;
  if (kept) check(m, m->cl.EnqueueCopyBuffer(m->queue, b->memory, larger, 0, 0, kept, 0, NULL, NULL), "move a tensor");
  release(m, &b->memory);
  b->memory = larger, b->size = roomy;
}

HELPER void grow_image(model *m, block *b, uint32_t texels, int64_t width, int64_t height) {
  if (m->status || ((size_t)width <= b->width && (size_t)height <= b->height)) return;
  width = greatest(width, (int64_t)b->width), height = greatest(height, (int64_t)b->height);
  release(m, &b->memory);
  b->memory = new_image(m, CL_READ_WRITE, texels, (size_t)width, (size_t)height, NULL, NULL, 0);
  b->width = b->memory ? (size_t)width : 0, b->height = b->memory ? (size_t)height : 0;
  b->size = b->width * b->height * (texels == CL_UINT8 ? 4 : texels == CL_FLOAT16 ? 8 : 16);
}

HELPER void limit_slot(model *m, int number, int64_t most) { m->slots[number].most = most + 1; }

HELPER void want(model *m, int number, int64_t size) { m->blocks[number].wanted = (size_t)size, m->blocks[number].is_budgeted = 1; }

/* Frees the temporaries of earlier runs if they leave no room for those that are wanted, beside the state. */
HELPER void keep_to_budget(model *m) {
  int64_t total = m->state_bytes;
  int at;
  for (at = PORTS; at < SLOTS; at++) total += greatest(0, m->slots[at].most - 1);
  for (at = 0; at < BLOCKS; at++)
    if (m->blocks[at].is_budgeted) total += greatest((int64_t)m->blocks[at].size, (int64_t)m->blocks[at].wanted);
  if (total > MEMORY_BUDGET) drop_views(m);
  for (at = 0; at < BLOCKS; at++) {
    block *b = &m->blocks[at];
    if (total > MEMORY_BUDGET && b->is_budgeted && b->size > b->wanted) release(m, &b->memory), b->size = b->width = b->height = 0;
    b->wanted = 0;
  }
}

HELPER void arena(model *m, int number, int64_t size) {
  if ((size_t)size > m->blocks[number].size) drop_views(m);
  grow(m, &m->blocks[number], (size_t)size, 0, 0);
}

/* Returns a number that scales the offsets in an arena. It has room to spare, up to `most`, so that it seldom moves. */
HELPER int64_t stretch(model *m, int number, int64_t needed, int64_t most) {
  int64_t *present = &m->stretches[number];
  if (needed > *present || *present > most) {
    drop_views(m);
    *present = *present ? least(most, (int64_t)(needed * HEADROOM)) : needed;
  }
  return *present;
}

/* Gives room to a tensor that is about to be written. The caller's memory must have it already. */
HELPER void room(model *m, int number, int64_t size, int64_t kept) {
  slot *s = &m->slots[number];
  const int64_t most = s->most ? s->most - 1 : INT64_MAX;
  if (size > most) fail(m, NAME_OUT_OF_RANGE, "the model computes tensors that are too large for its memory_budget");
  else if (s->used == &s->own)
    grow(m, &s->own, (size_t)size, s->own.size ? (size_t)least(most, (int64_t)(size * HEADROOM)) : 0, (size_t)kept);
  else if ((size_t)size > s->used->size)
    fail(m, NAME_BAD_ARGUMENT, "\"%s\" needs %lld bytes, and the bound buffer has %llu", port_specs[number].name,
         (long long)size, (unsigned long long)s->used->size);
}

HELPER void image_room(model *m, int number, int64_t width, int64_t height) {
  slot *s = &m->slots[number];
  if (s->used == &s->own) grow_image(m, &s->own, port_specs[number].texels, width, height);
  else if ((size_t)width > s->used->width || (size_t)height > s->used->height)
    fail(m, NAME_BAD_ARGUMENT, "\"%s\" needs an image of %lld by %lld texels", port_specs[number].name,
         (long long)width, (long long)height);
}

/* Tells whether Khronos's extension has imported some memory. */
static int is_external(model *m, cl_mem memory) {
  uint64_t properties[32] = {0};
  int at;
  if (!has_extension(m, "cl_khr_external_memory_dma_buf")) return 0;
  m->cl.GetMemObjectInfo(memory, CL_MEM_PROPERTIES, sizeof properties, properties, NULL);
  for (at = 0; at < 32 && properties[at] != CL_KHR_DMA_BUF;) at += 2;
  return at < 32 && load_extension(m, "clEnqueueAcquireExternalMemObjectsKHR", &m->acquire) &&
         load_extension(m, "clEnqueueReleaseExternalMemObjectsKHR", &m->give_back);
}

/* A queue must acquire such memory before its kernels use it, and give it back afterwards. */
static void hand_over(model *m, int32_t (*call)(cl_queue, uint32_t, const cl_mem *, CL_EVENTS)) {
  cl_mem memories[PORTS];
  uint32_t count = 0;
  int at;
  for (at = 0; at < PORTS; at++)
    if (m->slots[at].used == &m->slots[at].bound && m->slots[at].is_external) memories[count++] = m->slots[at].bound.memory;
  if (count) check(m, call(m->queue, count, memories, 0, NULL, NULL), "hand over imported memory");
}

/* Starts to bring the status words of the running plan to the host. */
static void fetch_words(model *m) {
  const plan *p = m->running;
  if (!p->checks || !m->status_buffers[p->first_check]) return;
  check(m, m->cl.EnqueueReadBuffer(m->queue, m->status_buffers[p->first_check], 0, 0, 4 * (size_t)p->checks,
                                   m->words + p->first_check, 0, NULL, NULL), "read the status");
}

/* Returns the number of the first check that the words so far show to have failed, or -1. */
static int failed_check(const model *m) {
  int at;
  for (at = 0; at < CHECKS; at++)
    if (m->words[at] && check_specs[at].kind != WITNESS_CHECK && (check_specs[at].kind != SUSPECT_CHECK || m->words[at + 1]))
      return at;
  return -1;
}

/* Waits for all runs, and reports what they have found. That goes before any failure that it may have caused. */
static void settle(model *m) {
  int at;
  check(m, m->cl.Finish(m->queue), "finish a run");
  if ((at = failed_check(m)) >= 0) {
    m->status = NAME_OK;
    if (check_specs[at].kind != INDEX_CHECK) fail(m, NAME_OVERFLOW, "%s", check_specs[at].before);
    else fail(m, NAME_BAD_INDEX, "%s%d%s", check_specs[at].before, m->words[at] - (m->words[at] > 0), check_specs[at].after);
  }
  for (at = 0; at < CHECKS && !m->words[at];) at++;
  if (at == CHECKS) return;
  memset(m->words, 0, sizeof m->words);
  for (at = 0; at < CHECKS; at++) release(m, &m->status_buffers[at]);
}

HELPER void pass_int32(model *m, int64_t value) {
  const int32_t narrow = (int32_t)value;
  pass(m, &narrow, sizeof narrow);
}
HELPER void pass_uint64(model *m, int64_t value) { pass(m, &value, sizeof value); }
HELPER void pass_slot(model *m, int number) { pass(m, &m->slots[number].used->memory, sizeof(cl_mem)); }
HELPER void pass_weight(model *m, int number) { pass(m, &m->weights[number], sizeof(cl_mem)); }
HELPER void pass_block(model *m, int number) { pass(m, &m->blocks[number].memory, sizeof(cl_mem)); }
HELPER void pass_status(model *m) {
  static const int32_t zeros[CHECKS + 1] = {0};
  cl_mem *buffer = &m->status_buffers[m->running->first_check];
  if (!*buffer) *buffer = new_buffer(m, CL_READ_WRITE | CL_COPY_HOST, 4 * (size_t)m->running->checks, zeros);
  pass(m, buffer, sizeof *buffer);
}

static void cut(model *m, int view, int whole, int64_t offset, int64_t size) {
  size_t region[2];
  int32_t code;
  if (m->status || m->views[view] || !size) return;
  region[0] = (size_t)offset, region[1] = (size_t)size;
  m->views[view] = m->cl.CreateSubBuffer(m->blocks[whole].memory, 0, CL_REGION, region, &code);
  need(m, code != -13, "sub-buffers at the model's alignment");
  check(m, code, "make a sub-buffer");
  if (m->views[view]) m->view_order[m->view_count++] = view;
}

HELPER void pass_slice(model *m, int view, int whole, int64_t offset, int64_t size) {
  cut(m, view, whole, offset, size);
  pass(m, &m->views[view], sizeof(cl_mem));
}

/* It takes two views: a sub-buffer, and the image over that. A stretch may leave more rows than an image can have. */
HELPER void pass_arena_image(model *m, int view, int whole, int64_t offset, int64_t pitch, uint32_t texels,
                             int64_t width, int64_t height) {
  height = least(height, (int64_t)m->tallest);
  cut(m, view, whole, offset, pitch * height);
  if (!m->views[view + 1]) {
    m->views[view + 1] = new_image(m, CL_READ_WRITE, texels, (size_t)width, (size_t)height, NULL, m->views[view], (size_t)pitch);
    if (m->views[view + 1]) m->view_order[m->view_count++] = view + 1;
  }
  pass(m, &m->views[view + 1], sizeof(cl_mem));
}

HELPER void stream(model *m, int weight, int whole, int64_t offset) {
  const weight_spec *spec = &weight_specs[weight];
  if (m->status || !spec->size) return;
  check(m, m->cl.EnqueueWriteBuffer(m->queue, m->blocks[whole].memory, 0, (size_t)offset, (size_t)spec->size,
                                    m->weight_bytes + spec->offset, 0, NULL, NULL), "stream a weight");
}

/* Waits for some integers in a slot, and leaves them in `numbers`. */
HELPER void read_numbers(model *m, int number, size_t size, size_t count) {
  int32_t narrow;
  if (m->status) return;
  fetch_words(m);
  check(m, m->cl.EnqueueReadBuffer(m->queue, m->slots[number].used->memory, 1, 0, size * count, m->numbers, 0, NULL, NULL),
        "read a size");
  if (failed_check(m) >= 0) settle(m);
  while (size == sizeof narrow && count--) {
    memcpy(&narrow, (const char *)m->numbers + count * size, size);
    m->numbers[count] = narrow;
  }
}

/* Returns a number that a node has computed, or `low` after a failure. */
HELPER int64_t served(model *m, int64_t number, int64_t low, int64_t high, const char *node) {
  if (number < low || number > high)
    fail(m, NAME_OUT_OF_RANGE, "\"%s\" computes the number %lld, and the model was compiled for %lld to %lld", node,
         (long long)number, (long long)low, (long long)high);
  return m->status ? low : number;
}

HELPER void require(model *m, int64_t fact, const char *node) {
  if (fact < 0) fail(m, NAME_OUT_OF_RANGE, "\"%s\" computes with sizes that the model was not compiled for", node);
}

HELPER void copy(model *m, int source, int to, int64_t size, int64_t offset) {
  if (size) room(m, to, offset + size, offset);
  if (m->status || !size) return;
  check(m, m->cl.EnqueueCopyBuffer(m->queue, m->slots[source].used->memory, m->slots[to].used->memory, 0, (size_t)offset,
                                   (size_t)size, 0, NULL, NULL), "copy a tensor");
}

HELPER void draw(model *m, int number) {
  const uint64_t pattern = (uint64_t)m->entropy << 32 | m->draws++;
  room(m, number, 8, 0);
  if (m->status) return;
  check(m, m->cl.EnqueueFillBuffer(m->queue, m->slots[number].used->memory, &pattern, 8, 0, 8, 0, NULL, NULL), "draw");
}

/* These take an int64_t for each axis. A state that no run has filled takes its shape from the plan. */
HELPER int has_shape(model *m, int port, ...) {
  NAME_tensor *tensor = &m->ports[port];
  int axis, is_equal = 1;
  va_list sizes;
  va_start(sizes, port);
  for (axis = 0; axis < tensor->rank; axis++) {
    const int64_t size = va_arg(sizes, int64_t);
    if (m->is_fresh[port] && m->is_fresh[port] != axis + 2) tensor->shape[axis] = size;
    is_equal &= tensor->shape[axis] == size;
  }
  va_end(sizes);
  return is_equal;
}

HELPER void describe(model *m, int port, int64_t bytes, int64_t width, int64_t height, int rank, ...) {
  NAME_tensor *tensor = &m->ports[port];
  int axis;
  va_list sizes;
  va_start(sizes, rank);
  tensor->rank = rank, tensor->bytes = (size_t)bytes;
  tensor->image_width = (size_t)width, tensor->image_height = (size_t)height;
  for (axis = 0; axis < rank; axis++) tensor->shape[axis] = va_arg(sizes, int64_t);
  va_end(sizes);
}

/* Tells whether an input that decides a shape or a branch holds what a plan was compiled for. */
HELPER int has_value(model *m, int input, const char *value, size_t size) {
  if (!m->given) return 1; /* Only a description goes without the inputs. */
  return m->given[input].data && m->given[input].bytes >= size && !memcmp(m->given[input].data, value, size);
}
