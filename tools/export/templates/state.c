/* ---- The calls on a state ---- */

NAME_status NAME_create_state(NAME_model *m, NAME_state **state) {
  if (state) *state = NULL;
  if (!enter(m)) return status_of(m);
  if (!CARRIED || !state) fail(m, NAME_BAD_ARGUMENT, state ? "the model has no state" : "there is no place for the state");
  else if (!(*state = (NAME_state *)calloc(1, sizeof **state))) fail(m, NAME_NO_MEMORY, "no memory is left for a state");
  else (*state)->owner = m;
  return m->status;
}

void NAME_destroy_state(NAME_state *state) {
  int at;
  if (state && state->owner->uncommitted == state) state->owner->uncommitted = NULL;
  for (at = 0; state && at < CARRIED; at++) {
    release(state->owner, &state->each[at].memory.memory);
    release(state->owner, &state->each[at].spare.memory);
  }
  if (state) release(state->owner, &state->scratch.memory);
  free(state);
}

NAME_status NAME_reset_state(NAME_state *state) {
  int at;
  if (!state) return NAME_BAD_ARGUMENT;
  if (!enter(state->owner)) return state->owner->status;
  for (at = 0; at < CARRIED; at++) state->each[at].is_held = 0;
  return NAME_OK;
}

int64_t NAME_state_rows(const NAME_state *state) {
  int64_t rows = 0;
  int at;
  for (at = 0; state && at < CARRIED; at++) {
    const carried_spec *spec = &carried_specs[at];
    const model *m = state->owner;
    const int is_moving = m->uncommitted == state && !m->is_unchanged[spec->output];
    if (spec->axis >= 0 && (spec->grows || spec->recurs) && (is_moving || state->each[at].is_held))
      rows = greatest(rows, (is_moving ? &m->ports[spec->output] : &state->each[at].held)->shape[spec->axis]);
  }
  return rows;
}

NAME_status NAME_truncate_state(NAME_state *state, int64_t rows) {
  int at;
  if (!state) return NAME_BAD_ARGUMENT;
  if (!enter(state->owner)) return state->owner->status;
  if (rows < 0 || rows > NAME_state_rows(state))
    fail(state->owner, NAME_BAD_ARGUMENT, "the state holds %lld rows", (long long)NAME_state_rows(state));
  for (at = 0; at < CARRIED; at++)
    if (carried_specs[at].recurs && state->each[at].is_held)
      fail(state->owner, NAME_BAD_ARGUMENT, "the state keeps no earlier values, so it can only be reset");
  for (at = 0; at < CARRIED && !state->owner->status; at++)
    if (carried_specs[at].grows) {
      int64_t *held = &state->each[at].held.shape[carried_specs[at].axis];
      *held = least(*held, rows);
    }
  return state->owner->status;
}

static size_t held_bytes(const carried *each) { return each->is_held ? elements_of(&each->held) * each->element : 0; }

static void copy_bytes(model *m, const block *from, const block *to, size_t bytes) {
  if (!m->status && bytes)
    check(m, m->cl.EnqueueCopyBuffer(m->queue, from->memory, to->memory, 0, 0, bytes, 0, NULL, NULL), "copy the state");
}

NAME_status NAME_copy_state(NAME_state *state, NAME_state **copy) {
  int at;
  if (copy) *copy = NULL;
  if (!state) return NAME_BAD_ARGUMENT;
  if (NAME_create_state(state->owner, copy)) return state->owner->status;
  for (at = 0; at < CARRIED; at++) {
    const carried *from = &state->each[at];
    carried *to = &(*copy)->each[at];
    to->held = from->held, to->element = from->element, to->is_held = from->is_held;
    grow(state->owner, &to->memory, held_bytes(from), from->memory.size, 0);
    copy_bytes(state->owner, &from->memory, &to->memory, held_bytes(from));
    clear_from(state->owner, &to->memory, held_bytes(from));
  }
  if (state->owner->status) NAME_destroy_state(*copy), *copy = NULL;
  return state->owner->status;
}

/* Checks a selection, and makes room for it. All that can fail comes before any change. */
static void prepare_selection(model *m, NAME_state *state, int count, const int64_t *rows) {
  int at, place, has_batch = 0;
  if (count < 1 || !rows) fail(m, NAME_BAD_ARGUMENT, "a selection needs one row or more");
  for (at = 0; at < CARRIED && !m->status; at++) {
    const carried_spec *spec = &carried_specs[at];
    carried *each = &state->each[at];
    const size_t before = held_bytes(each), room = each->memory.size;
    const int64_t batch = spec->batch >= 0 && each->is_held ? each->held.shape[spec->batch] : 0;
    const size_t after = batch ? before / (size_t)batch * (size_t)count : 0;
    if (spec->batch < 0) continue;
    has_batch = 1;
    if (!each->is_held) fail(m, NAME_BAD_ARGUMENT, "the state has no batch before its first run");
    for (place = 0; place < count; place++)
      if (rows[place] < 0 || rows[place] >= batch)
        fail(m, NAME_BAD_ARGUMENT, "a batch of %lld has no row %lld", (long long)batch, (long long)rows[place]);
    if (spec->is_batch_fixed && count != batch)
      fail(m, NAME_BAD_ARGUMENT, "\"%s\" always has %lld rows", each->held.name, (long long)batch);
    grow(m, &each->memory, after, spec->grows ? CACHE_FACTOR * after : after, before);
    if (each->memory.size != room) clear_from(m, &each->memory, before);
    grow(m, &state->scratch, after, each->memory.size, 0);
  }
  if (!has_batch) fail(m, NAME_BAD_ARGUMENT, "the declared shapes of the state do not tell which axis is the batch");
}

NAME_status NAME_select_state(NAME_state *state, int count, const int64_t *rows) {
  model *m = state ? state->owner : NULL;
  int at, axis, place;
  if (!enter(m)) return status_of(m);
  prepare_selection(m, state, count, rows);
  for (at = 0; at < CARRIED && !m->status; at++) {
    const carried_spec *spec = &carried_specs[at];
    carried *each = &state->each[at];
    const size_t before = held_bytes(each);
    size_t run = each->element, pitch;
    if (spec->batch < 0) continue;
    for (axis = spec->batch + 1; axis < each->held.rank; axis++) /* The axis that grows is the outermost. */
      if (!spec->grows || axis != spec->axis) run *= (size_t)each->held.shape[axis];
    pitch = run * (size_t)each->held.shape[spec->batch];
    for (place = 0; place < count && before; place++) {
      const size_t from[3] = {(size_t)rows[place] * run, 0, 0}, to[3] = {(size_t)place * run, 0, 0};
      const size_t region[3] = {run, before / pitch, 1};
      check(m, m->cl.EnqueueCopyBufferRect(m->queue, each->memory.memory, state->scratch.memory, from, to, region, pitch, 0,
                                           run * (size_t)count, 0, 0, NULL, NULL), "select rows");
    }
    each->held.shape[spec->batch] = count;
    copy_bytes(m, &state->scratch, &each->memory, held_bytes(each));
    if (held_bytes(each) < before) clear_from(m, &each->memory, held_bytes(each));
  }
  return m->status;
}
