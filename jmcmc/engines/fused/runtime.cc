// The one handler that XLA calls on the host. It spreads a kernel's chains over XLA's threads.

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "host.h"
#include "xla/ffi/api/c_api.h"

typedef KERNEL(Kernel);

// Python's: waits for a kernel's compiler, and gives the kernel, or else null and a message.
extern "C" {
Kernel* (*wait_for)(u64 id, const char* source, size_t length, char* message, int capacity);
}

namespace {

// The kernels that are loaded, or about to be, and how many launches are using each.
struct Known { u64 id; Kernel* kernel; i64 users; Known* next; } *known;
bool is_locked;

struct Lock {
  Lock() { while (__atomic_test_and_set(&is_locked, __ATOMIC_ACQUIRE)) sched_yield(); }
  ~Lock() { __atomic_clear(&is_locked, __ATOMIC_RELEASE); }
};

int stops;  // odd while launches are being stopped

// Each buffer has a row for each chain, or for each run of chains that share it. A task is up to
// `width` chains out of one run of `run`, which all share their data.
struct Launch {
  Kernel* kernel;
  int seen;
  i64 width, run, tasks, batch, scratch_bytes, count, next, finished, holders;
  char** buffers;
  i64* chains_a_row;
};

i64 add(i64* counter, i64 amount) { return __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL); }

void let_go(Launch* launch) {
  if (add(&launch->holders, -1) == 1) free(launch);
}

// Do tasks until none is left. A thread that starts late finds none, and touches no buffer.
void work(Launch* launch) {
  char* scratch = (char*)aligned_alloc(64, launch->scratch_bytes);
  const i64 width = launch->width, run = launch->run, tasks_a_run = (run + width - 1) / width;
  i64 rows[launch->count], start;
  while (scratch && (start = add(&launch->next, launch->batch)) < launch->tasks) {
    i64 end = start + launch->batch < launch->tasks ? start + launch->batch : launch->tasks;
    for (i64 task = start; task < end; task++) {
      i64 place = task % tasks_a_run * width, chain = task / tasks_a_run * run + place;
      for (i64 k = 0; k < launch->count; k++) rows[k] = chain / launch->chains_a_row[k];
      const int count = run - place < width ? run - place : width;
      launch->kernel(launch->buffers, rows, scratch, count, &stops, launch->seen);
    }
    add(&launch->finished, end - start);
  }
  free(scratch);
}

void help(void* launch) {
  work((Launch*)launch);
  let_go((Launch*)launch);
}

XLA_FFI_Error* fail(XLA_FFI_CallFrame* frame, const char* message) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                    XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&args);
}

bool succeeded(XLA_FFI_CallFrame* frame, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) frame->api->XLA_FFI_Error_Destroy(&args);
  return !error;
}

Known** place_of(u64 id) {
  Known** place = &known;
  while (*place && (*place)->id != id) place = &(*place)->next;
  return place;
}

// While this lives, its kernel is not unloaded.
struct Use {
  Known* entry;
  explicit Use(u64 id) {
    Lock lock;
    Known** place = place_of(id);
    if (!*place && (*place = (Known*)malloc(sizeof(Known)))) **place = {id, nullptr, 0, nullptr};
    if ((entry = *place)) add(&entry->users, 1);
  }
  ~Use() { if (entry) add(&entry->users, -1); }

  Kernel* kernel(const XLA_FFI_ByteSpan* source, char* message, int capacity) {
    if (!entry) return nullptr;
    Kernel* found = __atomic_load_n(&entry->kernel, __ATOMIC_ACQUIRE);
    if (!found && (found = wait_for(entry->id, source->ptr, source->len, message, capacity)))
      __atomic_store_n(&entry->kernel, found, __ATOMIC_RELEASE);
    return found;
  }
};

}  // namespace

// Whether the kernel may be unloaded. If so, its next launch asks for it again.
extern "C" int forget(u64 id) {
  Lock lock;
  Known** place = place_of(id);
  if (Known* entry = *place) {
    if (add(&entry->users, 0)) return false;
    *place = entry->next;
    free(entry);
  }
  return true;
}

extern "C" void toggle_stop() { __atomic_fetch_add(&stops, 1, __ATOMIC_RELAXED); }

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr,
                             XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    return nullptr;
  }
  // Attributes come sorted by name: chains, kernel, run, scratch_bytes, source, threads, width.
  auto attribute = [&](int k) { return *(i64*)((XLA_FFI_Scalar*)frame->attrs.attrs[k])->value; };
  char message[2048] = "a kernel ran out of memory";
  i64 chains = attribute(0), run = attribute(2), threads = attribute(5), width = attribute(6);
  i64 tasks = chains / run * ((run + width - 1) / width);
  i64 count = frame->args.size + frame->rets.size;
  const int seen = __atomic_load_n(&stops, __ATOMIC_RELAXED) & ~1;
  Use use(attribute(1));
  Kernel* kernel = use.kernel((XLA_FFI_ByteSpan*)frame->attrs.attrs[4], message, sizeof message);
  Launch* launch = kernel ? (Launch*)malloc(sizeof(Launch) + 16 * count) : nullptr;
  if (!launch) return fail(frame, message);
  char** buffers = (char**)(launch + 1);
  *launch = {kernel, seen, width, run, tasks, 1 + tasks / (16 * threads), attribute(3), count,
             0, 0, 1, buffers, (i64*)(buffers + count)};
  for (i64 k = 0, inputs = frame->args.size; k < count; k++) {
    auto buffer =
        (XLA_FFI_Buffer*)(k < inputs ? frame->args.args[k] : frame->rets.rets[k - inputs]);
    buffers[k] = (char*)buffer->data;
    launch->chains_a_row[k] = chains / buffer->dims[0];
  }
  for (i64 thread = 1; thread < threads && thread < tasks; thread++) {
    XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                             frame->ctx, help, launch};
    add(&launch->holders, 1);
    if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) let_go(launch);
  }
  work(launch);
  // Only if this thread got no memory are any tasks left. Then nobody may start them.
  i64 started = add(&launch->next, tasks);
  for (int tries = 0; add(&launch->finished, 0) < (started < tasks ? started : tasks); tries++)
    tries < 4000 ? sched_yield() : usleep(100);
  let_go(launch);
  if (__atomic_load_n(&stops, __ATOMIC_RELAXED) != seen) return fail(frame, "stopped by Ctrl-C");
  return started < tasks ? fail(frame, message) : nullptr;
}
