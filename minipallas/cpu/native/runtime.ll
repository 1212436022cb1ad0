; The one handler through which XLA runs every native kernel. The structs are those of XLA's
; c_api.h, at version 0.3; later versions only add to their ends.

%Api = type {
  i64, ptr, {i64, ptr, i32, i32}, ptr,
  ptr, ptr, ptr,            ; 4: Error_Create, 6: Error_Destroy
  ptr, ptr, ptr, ptr,
  ptr, ptr,                 ; 11: State_Set, 12: State_Get
  ptr, ptr,
  ptr, ptr,                 ; 15: ThreadPool_Schedule, 16: ThreadPool_NumThreads
  ptr, ptr, ptr,            ; 17: Future_Create, 18: Future_SetAvailable, 19: Future_SetError
  ptr                       ; 20: RunId_Get
}
%List = type {i64, ptr, i64, ptr, ptr}            ; 2: length, 4: entries
%Attributes = type {i64, ptr, i64, ptr, ptr, ptr} ; 5: values
; 1: extension, 2: api, 3: context, 4: stage, 5: operands, 6: results, 7: attributes, 8: future
%Frame = type {i64, ptr, ptr, ptr, i32, %List, %List, %Attributes, ptr}
%Buffer = type {i64, ptr, i32, ptr}               ; 3: data
%Extension = type {i64, i32, ptr, ptr}            ; 1: type, 3: metadata
%Metadata = type {i64, {i64, ptr, i32, i32}, i32, i64}
%StateArguments = type {i64, ptr, ptr, i32, ptr, ptr}

; A kernel's module defines one. 0: how many executables have let go of it, 1: run, 2: count,
; 3: bytes of workspace, 4: how many of those start filled, 5: the most threads that it can use,
; or 0 if it waits for other devices
%Program = type {i64, ptr, ptr, i64, i64, i64}
; One call. 0: holders, 1: threads at work, 2: the next program, 3: how many there are, 4: how many
; a thread takes at a time, 5: the %Program, 6: the table of arrays, 7: whether memory ran out.
; If it waits for other devices, 8: XLA's api, 9: the future, 10: the site, 11: the execution's id.
; The table follows. A site is one call in an executable, and holds the address of its %Program.
%Job = type {i64, i64, i64, i64, i64, ptr, ptr, i64, ptr, ptr, ptr, i64}

; The number that XLA gave to the type of a site. handler.py sets it.
@type_id = global i64 0
@no_memory = private constant [76 x i8] c"minipallas: no memory for a kernel's blocks and values. Use smaller blocks.\00"

declare ptr @load_program(ptr, i64, ptr)
declare ptr @calloc(i64, i64)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)

define void @release(ptr %site) {
  %program = load ptr, ptr %site
  atomicrmw add ptr %program, i64 1 seq_cst
  call void @free(ptr %site)
  ret void
}

define internal ptr @api(ptr %frame, i64 %entry, ptr %arguments) {
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %first = getelementptr %Api, ptr %api, i32 0, i32 4
  %skipped = sub i64 %entry, 4
  %function.at = getelementptr ptr, ptr %first, i64 %skipped
  %function = load ptr, ptr %function.at
  %error = call ptr %function(ptr %arguments)
  ret ptr %error
}

define internal ptr @context(ptr %frame) {
  %at = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %at
  ret ptr %context
}

define internal ptr @error(ptr %frame, ptr %message, i32 %code) {
  %arguments = alloca {i64, ptr, ptr, i32}
  %a = insertvalue {i64, ptr, ptr, i32} {i64 28, ptr null, ptr null, i32 0}, ptr %message, 2
  %b = insertvalue {i64, ptr, ptr, i32} %a, i32 %code, 3
  store {i64, ptr, ptr, i32} %b, ptr %arguments
  %error = call ptr @api(ptr %frame, i64 4, ptr %arguments)
  ret ptr %error
}

; Whether a call to XLA worked. If not, its error is dropped.
define internal i1 @worked(ptr %frame, ptr %error) {
  %arguments = alloca {i64, ptr, ptr}
  %worked = icmp eq ptr %error, null
  br i1 %worked, label %end, label %drop
drop:
  %a = insertvalue {i64, ptr, ptr} {i64 24, ptr null, ptr null}, ptr %error, 2
  store {i64, ptr, ptr} %a, ptr %arguments
  call ptr @api(ptr %frame, i64 6, ptr %arguments)
  br label %end
end:
  ret i1 %worked
}

; Sets or gets the site that an executable was given when it was made.
define internal ptr @state(ptr %frame, i64 %entry, ptr %site.at) {
  %arguments = alloca %StateArguments
  %context = call ptr @context(ptr %frame)
  %given = load ptr, ptr %site.at
  %a = insertvalue %StateArguments {i64 48, ptr null, ptr null, i32 0, ptr @type_id, ptr null}, ptr %context, 2
  %b = insertvalue %StateArguments %a, ptr %given, 5
  store %StateArguments %b, ptr %arguments
  %error = call ptr @api(ptr %frame, i64 %entry, ptr %arguments)
  %state.at = getelementptr %StateArguments, ptr %arguments, i32 0, i32 5
  %state = load ptr, ptr %state.at
  store ptr %state, ptr %site.at
  ret ptr %error
}

; XLA first calls a handler just to ask about it.
define internal i1 @answered(ptr %frame) {
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %none = icmp eq ptr %extension, null
  br i1 %none, label %no, label %look
look:
  %type.at = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type.at
  %asks = icmp eq i32 %type, 1
  br i1 %asks, label %answer, label %no
answer:
  %metadata.at = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  store {i64, ptr, i32, i32} {i64 24, ptr null, i32 0, i32 3}, ptr %version
  %traits = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits
  %id = load i64, ptr @type_id
  %id.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 3
  store i64 %id, ptr %id.at
  ret i1 true
no:
  ret i1 false
}

; Runs when an executable is compiled or loaded. The call's one attribute is the kernel's module.
define ptr @instantiate(ptr %frame) {
  %message.at = alloca ptr
  %site.at = alloca ptr
  %answered = call i1 @answered(ptr %frame)
  br i1 %answered, label %end, label %load
load:
  %values.at = getelementptr %Frame, ptr %frame, i32 0, i32 7, i32 5
  %values = load ptr, ptr %values.at
  %span.at = load ptr, ptr %values
  %span = load {ptr, i64}, ptr %span.at
  %text = extractvalue {ptr, i64} %span, 0
  %length = extractvalue {ptr, i64} %span, 1
  %program = call ptr @load_program(ptr %text, i64 %length, ptr %message.at)
  %failed = icmp eq ptr %program, null
  br i1 %failed, label %fail, label %allocate
allocate:
  %site = call ptr @calloc(i64 1, i64 8)
  %lacking = icmp eq ptr %site, null
  br i1 %lacking, label %exhausted, label %keep
exhausted:
  store ptr @no_memory, ptr %message.at
  br label %fail
keep:
  store ptr %program, ptr %site
  store ptr %site, ptr %site.at
  %refusal = call ptr @state(ptr %frame, i64 11, ptr %site.at)
  ret ptr %refusal
fail:
  %message = load ptr, ptr %message.at
  %error = call ptr @error(ptr %frame, ptr %message, i32 9)
  ret ptr %error
end:
  ret ptr null
}

; Takes programs until none is left. A thread that comes late touches nothing but the job.
define internal void @work(ptr %job) {
start:
  %working = getelementptr %Job, ptr %job, i32 0, i32 1
  %next = getelementptr %Job, ptr %job, i32 0, i32 2
  %count.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %count = load i64, ptr %count.at
  %grain.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %grain = load i64, ptr %grain.at
  atomicrmw add ptr %working, i64 1 seq_cst
  %first = atomicrmw add ptr %next, i64 %grain seq_cst
  %any = icmp ult i64 %first, %count
  br i1 %any, label %allocate, label %end
allocate:
  %program.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %program = load ptr, ptr %program.at
  %table.at = getelementptr %Job, ptr %job, i32 0, i32 6
  %table = load ptr, ptr %table.at
  %run.at = getelementptr %Program, ptr %program, i32 0, i32 1
  %run = load ptr, ptr %run.at
  %bytes.at = getelementptr %Program, ptr %program, i32 0, i32 3
  %bytes = load i64, ptr %bytes.at
  %workspace = call ptr @aligned_alloc(i64 64, i64 %bytes)
  %lacking = icmp eq ptr %workspace, null
  br i1 %lacking, label %exhausted, label %fill
fill:
  %filled.at = getelementptr %Program, ptr %program, i32 0, i32 4
  %filled = load i64, ptr %filled.at
  call void @llvm.memset(ptr %workspace, i8 -1, i64 %filled, i1 false)
  br label %some
some:
  %from = phi i64 [%first, %fill], [%following, %more]
  %beyond = add i64 %from, %grain
  %to = call i64 @llvm.umin(i64 %beyond, i64 %count)
  %faulted = call i1 %run(ptr %table, ptr %workspace, i64 %from, i64 %to)
  br i1 %faulted, label %stop, label %more
more:
  %following = atomicrmw add ptr %next, i64 %grain seq_cst
  %left = icmp ult i64 %following, %count
  br i1 %left, label %some, label %done
exhausted:
  %flag = getelementptr %Job, ptr %job, i32 0, i32 7
  store atomic i64 1, ptr %flag seq_cst, align 8
  br label %stop
stop:
  atomicrmw umax ptr %next, i64 %count seq_cst
  br label %done
done:
  call void @free(ptr %workspace)
  br label %end
end:
  atomicrmw sub ptr %working, i64 1 seq_cst
  ret void
}

define internal void @let_go(ptr %job) {
  %holders = atomicrmw sub ptr %job, i64 1 seq_cst
  %last = icmp eq i64 %holders, 1
  br i1 %last, label %free, label %end
free:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

define internal void @help(ptr %job) {
  call void @work(ptr %job)
  call void @let_go(ptr %job)
  ret void
}

; Asks XLA's pool for `helpers` more threads.
define internal void @recruit(ptr %frame, ptr %job, i64 %helpers) {
start:
  %arguments = alloca {i64, ptr, ptr, ptr, ptr}
  %context = call ptr @context(ptr %frame)
  %a = insertvalue {i64, ptr, ptr, ptr, ptr} {i64 40, ptr null, ptr null, ptr @help, ptr null}, ptr %context, 2
  %b = insertvalue {i64, ptr, ptr, ptr, ptr} %a, ptr %job, 4
  store {i64, ptr, ptr, ptr, ptr} %b, ptr %arguments
  br label %test
test:
  %left = phi i64 [%helpers, %start], [%fewer, %ask]
  %more = icmp sgt i64 %left, 0
  br i1 %more, label %ask, label %end
ask:
  %fewer = sub i64 %left, 1
  atomicrmw add ptr %job, i64 1 seq_cst
  %error = call ptr @api(ptr %frame, i64 15, ptr %arguments)
  %worked = call i1 @worked(ptr %frame, ptr %error)
  br i1 %worked, label %test, label %refused
refused:
  call void @let_go(ptr %job)
  br label %end
end:
  ret void
}

; The size of XLA's pool, or 1 if it has none.
define internal i64 @threads(ptr %frame) {
  %count.at = alloca i64
  %arguments = alloca {i64, ptr, ptr, ptr}
  store i64 1, ptr %count.at
  %context = call ptr @context(ptr %frame)
  %a = insertvalue {i64, ptr, ptr, ptr} {i64 32, ptr null, ptr null, ptr null}, ptr %context, 2
  %b = insertvalue {i64, ptr, ptr, ptr} %a, ptr %count.at, 3
  store {i64, ptr, ptr, ptr} %b, ptr %arguments
  %error = call ptr @api(ptr %frame, i64 16, ptr %arguments)
  call i1 @worked(ptr %frame, ptr %error)
  %count = load i64, ptr %count.at
  %some = call i64 @llvm.smax(i64 %count, i64 1)
  ret i64 %some
}

; Waits only for threads that are at work, never for one in the pool's queue, so it cannot deadlock.
define internal void @wait(ptr %job) {
start:
  %working.at = getelementptr %Job, ptr %job, i32 0, i32 1
  br label %test
test:
  %attempt = phi i64 [0, %start], [%next, %yield], [%next, %sleep]
  %working = load atomic i64, ptr %working.at seq_cst, align 8
  %done = icmp eq i64 %working, 0
  br i1 %done, label %end, label %pause
pause:
  %next = add i64 %attempt, 1
  %briefly = icmp ult i64 %attempt, 1024
  br i1 %briefly, label %yield, label %sleep
yield:
  call i32 @sched_yield()
  br label %test
sleep:
  call i32 @usleep(i32 50)
  br label %test
end:
  ret void
}

; Does a job, and completes its future.
define internal ptr @work_apart(ptr %job) {
  %frame = alloca %Frame  ; XLA's own is gone by now.
  %arguments = alloca {i64, ptr, ptr, ptr}
  call void @work(ptr %job)
  %done = load %Job, ptr %job
  call void @let_go(ptr %job)
  %api = extractvalue %Job %done, 8
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  store ptr %api, ptr %api.at
  %future = extractvalue %Job %done, 9
  %a = insertvalue {i64, ptr, ptr, ptr} {i64 32, ptr null, ptr null, ptr null}, ptr %future, 2
  store {i64, ptr, ptr, ptr} %a, ptr %arguments
  %flag = extractvalue %Job %done, 7
  %enough = icmp eq i64 %flag, 0
  br i1 %enough, label %complete, label %exhausted
exhausted:
  %error = call ptr @error(ptr %frame, ptr @no_memory, i32 8)
  %b = insertvalue {i64, ptr, ptr, ptr} %a, ptr %error, 3
  store {i64, ptr, ptr, ptr} %b, ptr %arguments
  br label %complete
complete:
  %entry = select i1 %enough, i64 18, i64 19
  %refusal = call ptr @api(ptr %frame, i64 %entry, ptr %arguments)
  call i1 @worked(ptr %frame, ptr %refusal)
  ret ptr null
}

; Gives a job a thread of its own. Devices start independent calls in any order, so one that kept
; XLA's thread while it waited could hold up the very call that another device is waiting for.
define internal ptr @start_apart(ptr %frame, ptr %job) {
  %id.arguments = alloca {i64, ptr, ptr, i64}
  %future.arguments = alloca {i64, ptr, ptr}
  %thread.at = alloca ptr
  %context = call ptr @context(ptr %frame)
  %a = insertvalue {i64, ptr, ptr, i64} {i64 32, ptr null, ptr null, i64 0}, ptr %context, 2
  store {i64, ptr, ptr, i64} %a, ptr %id.arguments
  %no_id = call ptr @api(ptr %frame, i64 20, ptr %id.arguments)
  call i1 @worked(ptr %frame, ptr %no_id)
  store {i64, ptr, ptr} {i64 24, ptr null, ptr null}, ptr %future.arguments
  %refusal = call ptr @api(ptr %frame, i64 17, ptr %future.arguments)
  %made = icmp eq ptr %refusal, null
  br i1 %made, label %start, label %refused
refused:
  call void @let_go(ptr %job)
  ret ptr %refusal
start:
  %id.at = getelementptr {i64, ptr, ptr, i64}, ptr %id.arguments, i32 0, i32 3
  %id = load i64, ptr %id.at
  %future.at = getelementptr {i64, ptr, ptr}, ptr %future.arguments, i32 0, i32 2
  %future = load ptr, ptr %future.at
  %promise = getelementptr %Frame, ptr %frame, i32 0, i32 8
  store ptr %future, ptr %promise
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %b = load %Job, ptr %job
  %c = insertvalue %Job %b, ptr %api, 8
  %d = insertvalue %Job %c, ptr %future, 9
  %e = insertvalue %Job %d, i64 %id, 11
  store %Job %e, ptr %job
  %status = call i32 @pthread_create(ptr %thread.at, ptr null, ptr @work_apart, ptr %job)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %detach, label %here
detach:
  %thread = load ptr, ptr %thread.at
  call i32 @pthread_detach(ptr %thread)
  ret ptr null
here:
  call ptr @work_apart(ptr %job)
  ret ptr null
}

; Fills `table` with the address of each operand.
define internal void @list_arrays(ptr %buffers, i64 %length, ptr %table) {
start:
  br label %next
next:
  %number = phi i64 [0, %start], [%following, %next]
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %number
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.at
  %entry = getelementptr ptr, ptr %table, i64 %number
  store ptr %data, ptr %entry
  %following = add i64 %number, 1
  %more = icmp ult i64 %following, %length
  br i1 %more, label %next, label %end
end:
  ret void
}

; The table has the operands, and then the results. Neither list is empty.
define ptr @execute(ptr %frame) {
  %site.at = alloca ptr
  %answered = call i1 @answered(ptr %frame)
  br i1 %answered, label %end, label %find
find:
  store ptr null, ptr %site.at
  %refusal = call ptr @state(ptr %frame, i64 12, ptr %site.at)
  %found = icmp eq ptr %refusal, null
  br i1 %found, label %allocate, label %refused
refused:
  ret ptr %refusal
allocate:
  %site = load ptr, ptr %site.at
  %program = load ptr, ptr %site
  %operands.at = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %operands = load %List, ptr %operands.at
  %results.at = getelementptr %Frame, ptr %frame, i32 0, i32 6
  %results = load %List, ptr %results.at
  %operand.count = extractvalue %List %operands, 2
  %result.count = extractvalue %List %results, 2
  %arrays = add i64 %operand.count, %result.count
  %words = add i64 %arrays, 12
  %job = call ptr @calloc(i64 %words, i64 8)
  %lacking = icmp eq ptr %job, null
  br i1 %lacking, label %exhausted, label %run
run:
  %table = getelementptr %Job, ptr %job, i32 1
  %operand.buffers = extractvalue %List %operands, 4
  call void @list_arrays(ptr %operand.buffers, i64 %operand.count, ptr %table)
  %result.table = getelementptr ptr, ptr %table, i64 %operand.count
  %result.buffers = extractvalue %List %results, 4
  call void @list_arrays(ptr %result.buffers, i64 %result.count, ptr %result.table)

  %counter.at = getelementptr %Program, ptr %program, i32 0, i32 2
  %counter = load ptr, ptr %counter.at
  %count = call i64 %counter(ptr %table)
  %useful.at = getelementptr %Program, ptr %program, i32 0, i32 5
  %useful = load i64, ptr %useful.at
  %pool = call i64 @threads(ptr %frame)
  %some = call i64 @llvm.umax(i64 %useful, i64 1)
  %most = call i64 @llvm.umin(i64 %pool, i64 %some)
  %threads = call i64 @llvm.umin(i64 %most, i64 %count)
  ; Each thread comes back some 32 times, so that uneven programs even out.
  %turns = mul i64 %most, 32
  %share = udiv i64 %count, %turns
  %grain = call i64 @llvm.umax(i64 %share, i64 1)
  %a = insertvalue %Job zeroinitializer, i64 %count, 3
  %b = insertvalue %Job %a, i64 %grain, 4
  %c = insertvalue %Job %b, ptr %program, 5
  %d = insertvalue %Job %c, ptr %table, 6
  %e = insertvalue %Job %d, i64 1, 0
  %f = insertvalue %Job %e, ptr %site, 10
  store %Job %f, ptr %job
  %waits = icmp eq i64 %useful, 0
  br i1 %waits, label %apart, label %share_out
apart:
  %failure = call ptr @start_apart(ptr %frame, ptr %job)
  ret ptr %failure
share_out:
  %helpers = sub i64 %threads, 1
  call void @recruit(ptr %frame, ptr %job, i64 %helpers)
  call void @work(ptr %job)
  call void @wait(ptr %job)
  %flag.at = getelementptr %Job, ptr %job, i32 0, i32 7
  %flag = load atomic i64, ptr %flag.at seq_cst, align 8
  call void @let_go(ptr %job)
  %enough = icmp eq i64 %flag, 0
  br i1 %enough, label %end, label %exhausted
exhausted:
  %error = call ptr @error(ptr %frame, ptr @no_memory, i32 8)
  ret ptr %error
end:
  ret ptr null
}
