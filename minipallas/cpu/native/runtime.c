// The one handler through which XLA runs every native kernel.
//
// Users never compile this file. `make runtime` turns it into the LLVM IR in runtime.ll, which is
// checked in, and which llvmlite compiles when the first kernel is loaded. That one text serves
// x86-64 and AArch64, so no function may pass a struct by value, or an integer of under 32 bits.

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "xla/ffi/api/c_api.h"

// The system's headers describe one processor, so the few functions needed are declared here.
void *malloc(size_t size);
void *aligned_alloc(size_t alignment, size_t size);
void free(void *memory);
int sched_yield(void);
int usleep(unsigned microseconds);
int pthread_create(void **thread, const void *attributes, void *(*start)(void *), void *argument);
int pthread_detach(void *thread);

enum {
  // The version of XLA's interface in the oldest supported jaxlib. Nothing newer may be used here.
  // Later versions only add fields to the ends of its structs.
  API_MAJOR = 0,
  API_MINOR = 3,
  WORKSPACE_ALIGNMENT = 64,
  // Each thread comes back for more programs about this often, so that uneven ones even out.
  TURNS_PER_THREAD = 32,
  // A thread that waits for the others yields so many times, and then sleeps between its looks.
  YIELDS_BEFORE_SLEEPING = 1024,
  SLEEP_MICROSECONDS = 50,
};

static const char *const NO_MEMORY =
    "minipallas: no memory for a kernel's blocks and values. Use smaller blocks.";

// A compiled kernel. Its module defines this struct: see `program_text` in runtime.py.
typedef struct {
  // How many executables have let go of the kernel. Python may free the code once all have.
  _Atomic uint64_t releases;
  // Runs the programs from `first` up to `end`. Only the lowest bit of the result is defined, and
  // it says whether one of them met a fault.
  uint32_t (*run)(void **arrays, void *workspace, uint64_t first, uint64_t end);
  uint64_t (*count_programs)(void **arrays);
  uint64_t workspace_bytes;
  // So many bytes at the start of a workspace are filled with ones, which make a float NaN.
  uint64_t filled_bytes;
  // The most threads that are worth waking, or 0 if the kernel waits for other devices.
  uint64_t useful_threads;
} Kernel;

// One call of a kernel in an executable. Its address tells it from others that share the code.
typedef struct {
  Kernel *kernel;
} Site;

// One run of a call, which threads share.
typedef struct {
  // The threads that have the job's address, also those still queued. The last one frees the job.
  _Atomic uint64_t holders;
  _Atomic uint64_t threads_at_work;
  _Atomic uint64_t next_program;
  _Atomic uint64_t ran_out_of_memory;
  uint64_t programs;
  uint64_t programs_per_turn;
  const Kernel *kernel;

  // These four are set only for a kernel that waits for other devices. Its code reads `site` and
  // `run_id`, just before `arrays`, and chooses its mailbox by them.
  const XLA_FFI_Api *api;
  XLA_FFI_Future *future;
  const Site *site;
  int64_t run_id;

  // The address of each operand, and then that of each result.
  void *arrays[];
} Job;

_Static_assert(offsetof(Job, arrays) - offsetof(Job, site) == 2 * sizeof(void *),
               "module.py reads the site and the run's id as the entries -2 and -1 of the arrays");

// The number that XLA gave to the type of a site. handler.py sets it.
XLA_FFI_TypeId type_id;

// Compiles a module, or finds it among those that are loaded. If that fails, it returns NULL and
// sets `message`. runtime.py supplies this function.
Kernel *load_program(const char *text, size_t length, const char **message);

static uint64_t min(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t max(uint64_t a, uint64_t b) { return a > b ? a : b; }

// ---- Calling XLA

// Each of XLA's functions takes one struct, which starts with its own size.
#define ARGUMENTS(function, ...) \
  ((function##_Args){.struct_size = function##_Args_STRUCT_SIZE, __VA_ARGS__})
#define CALL(api, function, ...) (api)->function(&ARGUMENTS(function, __VA_ARGS__))

static XLA_FFI_Error *out_of_memory(const XLA_FFI_Api *api) {
  return CALL(api, XLA_FFI_Error_Create, .message = NO_MEMORY,
              .errc = XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
}

// Frees the error of a call that we can do without.
static void ignore(const XLA_FFI_Api *api, XLA_FFI_Error *error) {
  if (error) CALL(api, XLA_FFI_Error_Destroy, .error = error);
}

// XLA first calls a handler just to ask for its metadata. If this is such a call, it is answered.
static bool answered_a_question(XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) {
    return false;
  }
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version = (XLA_FFI_Api_Version){
      .struct_size = XLA_FFI_Api_Version_STRUCT_SIZE,
      .major_version = API_MAJOR,
      .minor_version = API_MINOR,
  };
  metadata->traits = 0;
  metadata->state_type_id = type_id;
  return true;
}

// The size of XLA's thread pool, or 1 if it has none.
static uint64_t pool_size(XLA_FFI_CallFrame *frame) {
  int64_t size = 1;
  ignore(frame->api,
         CALL(frame->api, XLA_FFI_ThreadPool_NumThreads, .ctx = frame->ctx, .num_threads = &size));
  return size > 1 ? (uint64_t)size : 1;
}

// ---- Running programs

// A job that only the caller holds, or NULL if there is no memory.
static Job *new_job(XLA_FFI_CallFrame *frame, const Kernel *kernel) {
  int64_t operands = frame->args.size, results = frame->rets.size;
  Job *job = malloc(sizeof(Job) + (size_t)(operands + results) * sizeof(void *));
  if (!job) return NULL;
  atomic_init(&job->holders, 1);
  atomic_init(&job->threads_at_work, 0);
  atomic_init(&job->next_program, 0);
  atomic_init(&job->ran_out_of_memory, false);
  for (int64_t i = 0; i < operands; i++) {
    job->arrays[i] = ((XLA_FFI_Buffer *)frame->args.args[i])->data;
  }
  for (int64_t i = 0; i < results; i++) {
    job->arrays[operands + i] = ((XLA_FFI_Buffer *)frame->rets.rets[i])->data;
  }
  job->kernel = kernel;
  job->programs = kernel->count_programs(job->arrays);
  job->programs_per_turn = 1;
  return job;
}

static void let_go(Job *job) {
  if (atomic_fetch_sub(&job->holders, 1) == 1) free(job);
}

// Returns the first of the programs that this thread is to run next. It may be past the last.
static uint64_t take_a_turn(Job *job) {
  return atomic_fetch_add(&job->next_program, job->programs_per_turn);
}

// Leaves no program for any thread to take.
static void cancel(Job *job) { atomic_store(&job->next_program, job->programs); }

// Runs the turn that starts at `first`, and then takes more until no program is left.
static void run_turns(Job *job, uint64_t first) {
  const Kernel *kernel = job->kernel;
  void *workspace = aligned_alloc(WORKSPACE_ALIGNMENT, kernel->workspace_bytes);
  if (!workspace) {
    atomic_store(&job->ran_out_of_memory, true);
    cancel(job);
    return;
  }
  __builtin_memset(workspace, 0xFF, kernel->filled_bytes);
  for (; first < job->programs; first = take_a_turn(job)) {
    uint64_t end = min(first + job->programs_per_turn, job->programs);
    bool faulted = kernel->run(job->arrays, workspace, first, end) & 1;
    if (faulted) cancel(job);
  }
  free(workspace);
}

// A thread that comes late touches nothing but the job, since the arrays and the code may be gone.
// It counts itself in before it takes a turn, so that `wait_for_helpers` cannot miss it.
static void work(Job *job) {
  atomic_fetch_add(&job->threads_at_work, 1);
  uint64_t first = take_a_turn(job);
  if (first < job->programs) run_turns(job, first);
  atomic_fetch_sub(&job->threads_at_work, 1);
}

// ---- Sharing a job with XLA's thread pool

static void help(void *job) {
  work(job);
  let_go(job);
}

// Asks XLA's pool for helpers, until `threads` have the job or the pool refuses.
static void recruit(XLA_FFI_CallFrame *frame, Job *job, uint64_t threads) {
  for (uint64_t recruited = 1; recruited < threads; recruited++) {
    atomic_fetch_add(&job->holders, 1);
    XLA_FFI_Error *refusal =
        CALL(frame->api, XLA_FFI_ThreadPool_Schedule, .ctx = frame->ctx, .task = help, .data = job);
    if (refusal) {
      ignore(frame->api, refusal);
      atomic_fetch_sub(&job->holders, 1);
      return;
    }
  }
}

// Waits for the threads at work. It never waits for one in the pool's queue, so it cannot deadlock.
static void wait_for_helpers(Job *job) {
  for (uint64_t looks = 0; atomic_load(&job->threads_at_work); looks++) {
    if (looks < YIELDS_BEFORE_SLEEPING) {
      sched_yield();
    } else {
      usleep(SLEEP_MICROSECONDS);
    }
  }
}

static XLA_FFI_Error *run_on_the_pool(XLA_FFI_CallFrame *frame, Job *job) {
  uint64_t threads = min(pool_size(frame), job->kernel->useful_threads);
  job->programs_per_turn = max(job->programs / (threads * TURNS_PER_THREAD), 1);
  recruit(frame, job, min(threads, job->programs));
  work(job);
  wait_for_helpers(job);
  bool ran_out_of_memory = atomic_load(&job->ran_out_of_memory);
  let_go(job);
  return ran_out_of_memory ? out_of_memory(frame->api) : NULL;
}

// ---- Kernels that wait for other devices

static void *work_and_complete_the_future(void *argument) {
  Job *job = argument;
  const XLA_FFI_Api *api = job->api;
  work(job);
  if (atomic_load(&job->ran_out_of_memory)) {
    XLA_FFI_Error *error = out_of_memory(api);
    ignore(api, CALL(api, XLA_FFI_Future_SetError, .future = job->future, .error = error));
  } else {
    ignore(api, CALL(api, XLA_FFI_Future_SetAvailable, .future = job->future));
  }
  let_go(job);
  return NULL;
}

// Devices start independent calls in any order. So a call that kept XLA's thread while it waited
// could hold up the very call that another device is waiting for.
static XLA_FFI_Error *run_on_a_new_thread(XLA_FFI_CallFrame *frame, Job *job, const Site *site) {
  const XLA_FFI_Api *api = frame->api;
  XLA_FFI_RunId_Get_Args run = ARGUMENTS(XLA_FFI_RunId_Get, .ctx = frame->ctx);
  ignore(api, api->XLA_FFI_RunId_Get(&run));
  XLA_FFI_Future_Create_Args created = ARGUMENTS(XLA_FFI_Future_Create, .future = NULL);
  XLA_FFI_Error *refusal = api->XLA_FFI_Future_Create(&created);
  if (refusal) {
    let_go(job);
    return refusal;
  }
  job->api = api;
  job->future = frame->future = created.future;
  job->site = site;
  job->run_id = run.run_id;

  void *thread;
  if (pthread_create(&thread, NULL, work_and_complete_the_future, job) == 0) {
    pthread_detach(thread);
  } else {
    work_and_complete_the_future(job);
  }
  return NULL;
}

// ---- What XLA calls

// Runs when an executable is destroyed.
void release(Site *site) {
  atomic_fetch_add(&site->kernel->releases, 1);
  free(site);
}

// Runs when an executable is compiled or loaded. The call's one attribute is the kernel's module.
XLA_FFI_Error *instantiate(XLA_FFI_CallFrame *frame) {
  if (answered_a_question(frame)) return NULL;
  Site *site = malloc(sizeof(Site));
  if (!site) return out_of_memory(frame->api);
  const XLA_FFI_ByteSpan *module = frame->attrs.attrs[0];
  const char *message;
  site->kernel = load_program(module->ptr, module->len, &message);
  if (!site->kernel) {
    free(site);
    return CALL(frame->api, XLA_FFI_Error_Create, .message = message,
                .errc = XLA_FFI_Error_Code_FAILED_PRECONDITION);
  }
  XLA_FFI_Error *refusal =
      CALL(frame->api, XLA_FFI_State_Set, .ctx = frame->ctx,
           .stage = XLA_FFI_ExecutionStage_INSTANTIATE, .type_id = &type_id, .state = site);
  if (refusal) release(site);
  return refusal;
}

// Runs for each call.
XLA_FFI_Error *execute(XLA_FFI_CallFrame *frame) {
  if (answered_a_question(frame)) return NULL;
  XLA_FFI_State_Get_Args found =
      ARGUMENTS(XLA_FFI_State_Get, .ctx = frame->ctx, .stage = XLA_FFI_ExecutionStage_INSTANTIATE,
                .type_id = &type_id);
  XLA_FFI_Error *refusal = frame->api->XLA_FFI_State_Get(&found);
  if (refusal) return refusal;
  const Site *site = found.state;
  Job *job = new_job(frame, site->kernel);
  if (!job) return out_of_memory(frame->api);
  bool waits_for_other_devices = site->kernel->useful_threads == 0;
  return waits_for_other_devices ? run_on_a_new_thread(frame, job, site)
                                 : run_on_the_pool(frame, job);
}
