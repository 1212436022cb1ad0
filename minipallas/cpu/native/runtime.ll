; Generated from runtime.c by `make runtime`. Do not edit.
; 58972df7691bf49e653c0b292de25d96c23ec5588803714045c7aa4d6c945290

%struct.XLA_FFI_TypeId = type { i64 }
%struct.XLA_FFI_Future_Create_Args = type { i64, ptr, ptr }
%struct.XLA_FFI_Error_Create_Args = type { i64, ptr, ptr, i32 }
%struct.XLA_FFI_State_Set_Args = type { i64, ptr, ptr, i32, ptr, ptr }
%struct.XLA_FFI_Error_Destroy_Args = type { i64, ptr, ptr }
%struct.XLA_FFI_ThreadPool_Schedule_Args = type { i64, ptr, ptr, ptr, ptr }
%struct.XLA_FFI_ThreadPool_NumThreads_Args = type { i64, ptr, ptr, ptr }
%struct.XLA_FFI_RunId_Get_Args = type { i64, ptr, ptr, i64 }
%struct.XLA_FFI_State_Get_Args = type { i64, ptr, ptr, i32, ptr, ptr }
%struct.XLA_FFI_Future_SetError_Args = type { i64, ptr, ptr, ptr }
%struct.XLA_FFI_Future_SetAvailable_Args = type { i64, ptr, ptr }

@type_id = global %struct.XLA_FFI_TypeId zeroinitializer, align 8
@.str = private unnamed_addr constant [76 x i8] c"minipallas: no memory for a kernel's blocks and values. Use smaller blocks.\00", align 1
@__const.run_on_a_new_thread.created = private unnamed_addr constant %struct.XLA_FFI_Future_Create_Args { i64 16, ptr null, ptr null }, align 8

define void @release(ptr noundef %site) local_unnamed_addr {
entry:
  %0 = load ptr, ptr %site, align 8
  %1 = atomicrmw add ptr %0, i64 1 seq_cst, align 8
  tail call void @free(ptr noundef nonnull %site)
  ret void
}

declare void @free(ptr noundef) local_unnamed_addr

define ptr @instantiate(ptr nocapture noundef readonly %frame) local_unnamed_addr {
entry:
  %.compoundliteral.i = alloca %struct.XLA_FFI_Error_Create_Args, align 8
  %message = alloca ptr, align 8
  %.compoundliteral = alloca %struct.XLA_FFI_Error_Create_Args, align 8
  %.compoundliteral15 = alloca %struct.XLA_FFI_State_Set_Args, align 8
  %extension_start.i = getelementptr inbounds i8, ptr %frame, i64 8
  %0 = load ptr, ptr %extension_start.i, align 8
  %tobool.not.i = icmp eq ptr %0, null
  br i1 %tobool.not.i, label %if.end, label %lor.lhs.false.i

lor.lhs.false.i:
  %type.i = getelementptr inbounds i8, ptr %0, i64 8
  %1 = load i32, ptr %type.i, align 8
  %cmp.not.i = icmp eq i32 %1, 1
  br i1 %cmp.not.i, label %answered_a_question.exit, label %if.end

answered_a_question.exit:
  %metadata3.i = getelementptr inbounds i8, ptr %0, i64 24
  %2 = load ptr, ptr %metadata3.i, align 8
  %api_version.i = getelementptr inbounds i8, ptr %2, i64 8
  store i64 24, ptr %api_version.i, align 8
  %.compoundliteral.sroa.2.0.api_version.sroa_idx.i = getelementptr inbounds i8, ptr %2, i64 16
  store ptr null, ptr %.compoundliteral.sroa.2.0.api_version.sroa_idx.i, align 8
  %.compoundliteral.sroa.3.0.api_version.sroa_idx.i = getelementptr inbounds i8, ptr %2, i64 24
  store i32 0, ptr %.compoundliteral.sroa.3.0.api_version.sroa_idx.i, align 8
  %.compoundliteral.sroa.4.0.api_version.sroa_idx.i = getelementptr inbounds i8, ptr %2, i64 28
  store i32 3, ptr %.compoundliteral.sroa.4.0.api_version.sroa_idx.i, align 4
  %traits.i = getelementptr inbounds i8, ptr %2, i64 32
  store i32 0, ptr %traits.i, align 8
  %state_type_id.i = getelementptr inbounds i8, ptr %2, i64 40
  %3 = load i64, ptr @type_id, align 8
  store i64 %3, ptr %state_type_id.i, align 8
  br label %return

if.end:
  %call1 = tail call ptr @malloc(i64 noundef 8)
  %tobool.not = icmp eq ptr %call1, null
  br i1 %tobool.not, label %if.then2, label %if.end4

if.then2:
  %api = getelementptr inbounds i8, ptr %frame, i64 16
  %4 = load ptr, ptr %api, align 8
  call void @llvm.lifetime.start.p0(i64 32, ptr nonnull %.compoundliteral.i)
  %XLA_FFI_Error_Create.i = getelementptr inbounds i8, ptr %4, i64 48
  %5 = load ptr, ptr %XLA_FFI_Error_Create.i, align 8
  store i64 28, ptr %.compoundliteral.i, align 8
  %extension_start.i37 = getelementptr inbounds i8, ptr %.compoundliteral.i, i64 8
  store ptr null, ptr %extension_start.i37, align 8
  %message.i = getelementptr inbounds i8, ptr %.compoundliteral.i, i64 16
  store ptr @.str, ptr %message.i, align 8
  %errc.i = getelementptr inbounds i8, ptr %.compoundliteral.i, i64 24
  store i32 8, ptr %errc.i, align 8
  %call.i = call ptr %5(ptr noundef nonnull %.compoundliteral.i)
  call void @llvm.lifetime.end.p0(i64 32, ptr nonnull %.compoundliteral.i)
  br label %return

if.end4:
  %attrs5 = getelementptr inbounds i8, ptr %frame, i64 160
  %6 = load ptr, ptr %attrs5, align 8
  %7 = load ptr, ptr %6, align 8
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %message)
  %8 = load ptr, ptr %7, align 8
  %len = getelementptr inbounds i8, ptr %7, i64 8
  %9 = load i64, ptr %len, align 8
  %call6 = call ptr @load_program(ptr noundef %8, i64 noundef %9, ptr noundef nonnull %message)
  store ptr %call6, ptr %call1, align 8
  %tobool8.not = icmp eq ptr %call6, null
  br i1 %tobool8.not, label %if.then9, label %if.end13

if.then9:
  call void @free(ptr noundef nonnull %call1)
  %api10 = getelementptr inbounds i8, ptr %frame, i64 16
  %10 = load ptr, ptr %api10, align 8
  %XLA_FFI_Error_Create = getelementptr inbounds i8, ptr %10, i64 48
  %11 = load ptr, ptr %XLA_FFI_Error_Create, align 8
  store i64 28, ptr %.compoundliteral, align 8
  %extension_start = getelementptr inbounds i8, ptr %.compoundliteral, i64 8
  store ptr null, ptr %extension_start, align 8
  %message11 = getelementptr inbounds i8, ptr %.compoundliteral, i64 16
  %12 = load ptr, ptr %message, align 8
  store ptr %12, ptr %message11, align 8
  %errc = getelementptr inbounds i8, ptr %.compoundliteral, i64 24
  store i32 9, ptr %errc, align 8
  %call12 = call ptr %11(ptr noundef nonnull %.compoundliteral)
  br label %cleanup

if.end13:
  %api14 = getelementptr inbounds i8, ptr %frame, i64 16
  %13 = load ptr, ptr %api14, align 8
  %XLA_FFI_State_Set = getelementptr inbounds i8, ptr %13, i64 104
  %14 = load ptr, ptr %XLA_FFI_State_Set, align 8
  store i64 48, ptr %.compoundliteral15, align 8
  %extension_start17 = getelementptr inbounds i8, ptr %.compoundliteral15, i64 8
  store ptr null, ptr %extension_start17, align 8
  %ctx = getelementptr inbounds i8, ptr %.compoundliteral15, i64 16
  %ctx18 = getelementptr inbounds i8, ptr %frame, i64 24
  %15 = load ptr, ptr %ctx18, align 8
  store ptr %15, ptr %ctx, align 8
  %stage = getelementptr inbounds i8, ptr %.compoundliteral15, i64 24
  store i32 0, ptr %stage, align 8
  %type_id = getelementptr inbounds i8, ptr %.compoundliteral15, i64 32
  store ptr @type_id, ptr %type_id, align 8
  %state = getelementptr inbounds i8, ptr %.compoundliteral15, i64 40
  store ptr %call1, ptr %state, align 8
  %call19 = call ptr %14(ptr noundef nonnull %.compoundliteral15)
  %tobool20.not = icmp eq ptr %call19, null
  br i1 %tobool20.not, label %cleanup, label %if.then21

if.then21:
  %16 = load ptr, ptr %call1, align 8
  %17 = atomicrmw add ptr %16, i64 1 seq_cst, align 8
  call void @free(ptr noundef nonnull %call1)
  br label %cleanup

cleanup:
  %retval.0 = phi ptr [ %call12, %if.then9 ], [ %call19, %if.then21 ], [ null, %if.end13 ]
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %message)
  br label %return

return:
  %retval.2 = phi ptr [ null, %answered_a_question.exit ], [ %retval.0, %cleanup ], [ %call.i, %if.then2 ]
  ret ptr %retval.2
}

declare void @llvm.lifetime.start.p0(i64 immarg, ptr nocapture)

declare ptr @malloc(i64 noundef) local_unnamed_addr

declare ptr @load_program(ptr noundef, i64 noundef, ptr noundef) local_unnamed_addr

declare void @llvm.lifetime.end.p0(i64 immarg, ptr nocapture)

define ptr @execute(ptr nocapture noundef %frame) local_unnamed_addr {
entry:
  %.compoundliteral.i36.i = alloca %struct.XLA_FFI_Error_Create_Args, align 8
  %.compoundliteral.i.i21.i = alloca %struct.XLA_FFI_Error_Destroy_Args, align 8
  %.compoundliteral.i22.i = alloca %struct.XLA_FFI_ThreadPool_Schedule_Args, align 8
  %.compoundliteral.i.i.i = alloca %struct.XLA_FFI_Error_Destroy_Args, align 8
  %size.i.i = alloca i64, align 8
  %.compoundliteral.i.i37 = alloca %struct.XLA_FFI_ThreadPool_NumThreads_Args, align 8
  %.compoundliteral.i.i = alloca %struct.XLA_FFI_Error_Destroy_Args, align 8
  %run.i = alloca %struct.XLA_FFI_RunId_Get_Args, align 8
  %created.i = alloca %struct.XLA_FFI_Future_Create_Args, align 8
  %thread.i = alloca ptr, align 8
  %.compoundliteral.i = alloca %struct.XLA_FFI_Error_Create_Args, align 8
  %found = alloca %struct.XLA_FFI_State_Get_Args, align 8
  %extension_start.i = getelementptr inbounds i8, ptr %frame, i64 8
  %0 = load ptr, ptr %extension_start.i, align 8
  %tobool.not.i = icmp eq ptr %0, null
  br i1 %tobool.not.i, label %if.end, label %lor.lhs.false.i

lor.lhs.false.i:
  %type.i = getelementptr inbounds i8, ptr %0, i64 8
  %1 = load i32, ptr %type.i, align 8
  %cmp.not.i = icmp eq i32 %1, 1
  br i1 %cmp.not.i, label %answered_a_question.exit, label %if.end

answered_a_question.exit:
  %metadata3.i = getelementptr inbounds i8, ptr %0, i64 24
  %2 = load ptr, ptr %metadata3.i, align 8
  %api_version.i = getelementptr inbounds i8, ptr %2, i64 8
  store i64 24, ptr %api_version.i, align 8
  %.compoundliteral.sroa.2.0.api_version.sroa_idx.i = getelementptr inbounds i8, ptr %2, i64 16
  store ptr null, ptr %.compoundliteral.sroa.2.0.api_version.sroa_idx.i, align 8
  %.compoundliteral.sroa.3.0.api_version.sroa_idx.i = getelementptr inbounds i8, ptr %2, i64 24
  store i32 0, ptr %.compoundliteral.sroa.3.0.api_version.sroa_idx.i, align 8
  %.compoundliteral.sroa.4.0.api_version.sroa_idx.i = getelementptr inbounds i8, ptr %2, i64 28
  store i32 3, ptr %.compoundliteral.sroa.4.0.api_version.sroa_idx.i, align 4
  %traits.i = getelementptr inbounds i8, ptr %2, i64 32
  store i32 0, ptr %traits.i, align 8
  %state_type_id.i = getelementptr inbounds i8, ptr %2, i64 40
  %3 = load i64, ptr @type_id, align 8
  store i64 %3, ptr %state_type_id.i, align 8
  br label %return

if.end:
  call void @llvm.lifetime.start.p0(i64 48, ptr nonnull %found)
  store i64 48, ptr %found, align 8
  %extension_start = getelementptr inbounds i8, ptr %found, i64 8
  store ptr null, ptr %extension_start, align 8
  %ctx = getelementptr inbounds i8, ptr %found, i64 16
  %ctx1 = getelementptr inbounds i8, ptr %frame, i64 24
  %4 = load ptr, ptr %ctx1, align 8
  store ptr %4, ptr %ctx, align 8
  %stage = getelementptr inbounds i8, ptr %found, i64 24
  store i32 0, ptr %stage, align 8
  %type_id = getelementptr inbounds i8, ptr %found, i64 32
  store ptr @type_id, ptr %type_id, align 8
  %state = getelementptr inbounds i8, ptr %found, i64 40
  store ptr null, ptr %state, align 8
  %api = getelementptr inbounds i8, ptr %frame, i64 16
  %5 = load ptr, ptr %api, align 8
  %XLA_FFI_State_Get = getelementptr inbounds i8, ptr %5, i64 112
  %6 = load ptr, ptr %XLA_FFI_State_Get, align 8
  %call2 = call ptr %6(ptr noundef nonnull %found)
  %tobool.not = icmp eq ptr %call2, null
  br i1 %tobool.not, label %if.end4, label %cleanup16

if.end4:
  %7 = load ptr, ptr %state, align 8
  %8 = load ptr, ptr %7, align 8
  %size.i = getelementptr inbounds i8, ptr %frame, i64 56
  %9 = load i64, ptr %size.i, align 8
  %size1.i = getelementptr inbounds i8, ptr %frame, i64 96
  %10 = load i64, ptr %size1.i, align 8
  %add.i = add nsw i64 %10, %9
  %mul.i = shl i64 %add.i, 3
  %add2.i = add i64 %mul.i, 88
  %call.i = call ptr @malloc(i64 noundef %add2.i)
  %tobool.not.i29 = icmp eq ptr %call.i, null
  br i1 %tobool.not.i29, label %if.then8, label %if.end.i30

if.end.i30:
  store i64 1, ptr %call.i, align 8
  %threads_at_work.i = getelementptr inbounds i8, ptr %call.i, i64 8
  store i64 0, ptr %threads_at_work.i, align 8
  %next_program.i = getelementptr inbounds i8, ptr %call.i, i64 16
  store i64 0, ptr %next_program.i, align 8
  %ran_out_of_memory.i = getelementptr inbounds i8, ptr %call.i, i64 24
  store i64 0, ptr %ran_out_of_memory.i, align 8
  %cmp50.i = icmp sgt i64 %9, 0
  br i1 %cmp50.i, label %for.body.lr.ph.i, label %for.cond7.preheader.i

for.body.lr.ph.i:
  %args4.i = getelementptr inbounds i8, ptr %frame, i64 72
  %arrays.i = getelementptr inbounds i8, ptr %call.i, i64 88
  br label %for.body.i

for.cond7.preheader.i:
  %cmp852.i = icmp sgt i64 %10, 0
  br i1 %cmp852.i, label %for.body10.lr.ph.i, label %if.end11

for.body10.lr.ph.i:
  %rets12.i = getelementptr inbounds i8, ptr %frame, i64 112
  %arrays15.i = getelementptr inbounds i8, ptr %call.i, i64 88
  br label %for.body10.i

for.body.i:
  %i.051.i = phi i64 [ 0, %for.body.lr.ph.i ], [ %inc.i, %for.body.i ]
  %11 = load ptr, ptr %args4.i, align 8
  %arrayidx.i = getelementptr inbounds ptr, ptr %11, i64 %i.051.i
  %12 = load ptr, ptr %arrayidx.i, align 8
  %data.i = getelementptr inbounds i8, ptr %12, i64 24
  %13 = load ptr, ptr %data.i, align 8
  %arrayidx5.i = getelementptr inbounds [0 x ptr], ptr %arrays.i, i64 0, i64 %i.051.i
  store ptr %13, ptr %arrayidx5.i, align 8
  %inc.i = add nuw nsw i64 %i.051.i, 1
  %exitcond.not.i = icmp eq i64 %inc.i, %9
  br i1 %exitcond.not.i, label %for.cond7.preheader.i, label %for.body.i

for.body10.i:
  %i6.053.i = phi i64 [ 0, %for.body10.lr.ph.i ], [ %inc19.i, %for.body10.i ]
  %14 = load ptr, ptr %rets12.i, align 8
  %arrayidx13.i = getelementptr inbounds ptr, ptr %14, i64 %i6.053.i
  %15 = load ptr, ptr %arrayidx13.i, align 8
  %data14.i = getelementptr inbounds i8, ptr %15, i64 24
  %16 = load ptr, ptr %data14.i, align 8
  %add16.i = add nsw i64 %i6.053.i, %9
  %arrayidx17.i = getelementptr inbounds [0 x ptr], ptr %arrays15.i, i64 0, i64 %add16.i
  store ptr %16, ptr %arrayidx17.i, align 8
  %inc19.i = add nuw nsw i64 %i6.053.i, 1
  %exitcond54.not.i = icmp eq i64 %inc19.i, %10
  br i1 %exitcond54.not.i, label %if.end11, label %for.body10.i

if.then8:
  %17 = load ptr, ptr %api, align 8
  call void @llvm.lifetime.start.p0(i64 32, ptr nonnull %.compoundliteral.i)
  %XLA_FFI_Error_Create.i = getelementptr inbounds i8, ptr %17, i64 48
  %18 = load ptr, ptr %XLA_FFI_Error_Create.i, align 8
  store i64 28, ptr %.compoundliteral.i, align 8
  %extension_start.i31 = getelementptr inbounds i8, ptr %.compoundliteral.i, i64 8
  store ptr null, ptr %extension_start.i31, align 8
  %message.i = getelementptr inbounds i8, ptr %.compoundliteral.i, i64 16
  store ptr @.str, ptr %message.i, align 8
  %errc.i = getelementptr inbounds i8, ptr %.compoundliteral.i, i64 24
  store i32 8, ptr %errc.i, align 8
  %call.i32 = call ptr %18(ptr noundef nonnull %.compoundliteral.i)
  call void @llvm.lifetime.end.p0(i64 32, ptr nonnull %.compoundliteral.i)
  br label %cleanup16

if.end11:
  %kernel21.i = getelementptr inbounds i8, ptr %call.i, i64 48
  store ptr %8, ptr %kernel21.i, align 8
  %count_programs.i = getelementptr inbounds i8, ptr %8, i64 16
  %19 = load ptr, ptr %count_programs.i, align 8
  %arrays22.i = getelementptr inbounds i8, ptr %call.i, i64 88
  %call23.i = call i64 %19(ptr noundef nonnull %arrays22.i)
  %programs.i = getelementptr inbounds i8, ptr %call.i, i64 32
  store i64 %call23.i, ptr %programs.i, align 8
  %programs_per_turn.i = getelementptr inbounds i8, ptr %call.i, i64 40
  store i64 1, ptr %programs_per_turn.i, align 8
  %20 = load ptr, ptr %7, align 8
  %useful_threads = getelementptr inbounds i8, ptr %20, i64 40
  %21 = load i64, ptr %useful_threads, align 8
  %cmp = icmp eq i64 %21, 0
  br i1 %cmp, label %cond.true, label %cond.false

cond.true:
  %22 = load ptr, ptr %api, align 8
  call void @llvm.lifetime.start.p0(i64 32, ptr nonnull %run.i)
  store i64 32, ptr %run.i, align 8
  %extension_start.i33 = getelementptr inbounds i8, ptr %run.i, i64 8
  store ptr null, ptr %extension_start.i33, align 8
  %ctx.i = getelementptr inbounds i8, ptr %run.i, i64 16
  %23 = load ptr, ptr %ctx1, align 8
  store ptr %23, ptr %ctx.i, align 8
  %run_id.i = getelementptr inbounds i8, ptr %run.i, i64 24
  store i64 0, ptr %run_id.i, align 8
  %XLA_FFI_RunId_Get.i = getelementptr inbounds i8, ptr %22, i64 176
  %24 = load ptr, ptr %XLA_FFI_RunId_Get.i, align 8
  %call.i34 = call ptr %24(ptr noundef nonnull %run.i)
  call void @llvm.lifetime.start.p0(i64 24, ptr nonnull %.compoundliteral.i.i)
  %tobool.not.i.i = icmp eq ptr %call.i34, null
  br i1 %tobool.not.i.i, label %ignore.exit.i, label %if.then.i.i

if.then.i.i:
  %XLA_FFI_Error_Destroy.i.i = getelementptr inbounds i8, ptr %22, i64 64
  %25 = load ptr, ptr %XLA_FFI_Error_Destroy.i.i, align 8
  store i64 24, ptr %.compoundliteral.i.i, align 8
  %extension_start.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i.i, i64 8
  store ptr null, ptr %extension_start.i.i, align 8
  %error1.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i.i, i64 16
  store ptr %call.i34, ptr %error1.i.i, align 8
  call void %25(ptr noundef nonnull %.compoundliteral.i.i)
  br label %ignore.exit.i

ignore.exit.i:
  call void @llvm.lifetime.end.p0(i64 24, ptr nonnull %.compoundliteral.i.i)
  call void @llvm.lifetime.start.p0(i64 24, ptr nonnull %created.i)
  call void @llvm.memcpy.p0.p0.i64(ptr noundef nonnull align 8 dereferenceable(24) %created.i, ptr noundef nonnull align 8 dereferenceable(24) @__const.run_on_a_new_thread.created, i64 24, i1 false)
  %XLA_FFI_Future_Create.i = getelementptr inbounds i8, ptr %22, i64 152
  %26 = load ptr, ptr %XLA_FFI_Future_Create.i, align 8
  %call3.i = call ptr %26(ptr noundef nonnull %created.i)
  %tobool.not.i35 = icmp eq ptr %call3.i, null
  br i1 %tobool.not.i35, label %if.end.i36, label %if.then.i

if.then.i:
  %27 = atomicrmw sub ptr %call.i, i64 1 seq_cst, align 8
  %cmp.i.i = icmp eq i64 %27, 1
  br i1 %cmp.i.i, label %if.then.i30.i, label %run_on_a_new_thread.exit

if.then.i30.i:
  call void @free(ptr noundef nonnull %call.i)
  br label %run_on_a_new_thread.exit

if.end.i36:
  %api4.i = getelementptr inbounds i8, ptr %call.i, i64 56
  store ptr %22, ptr %api4.i, align 8
  %future.i = getelementptr inbounds i8, ptr %created.i, i64 16
  %28 = load ptr, ptr %future.i, align 8
  %future5.i = getelementptr inbounds i8, ptr %frame, i64 168
  store ptr %28, ptr %future5.i, align 8
  %future6.i = getelementptr inbounds i8, ptr %call.i, i64 64
  store ptr %28, ptr %future6.i, align 8
  %site7.i = getelementptr inbounds i8, ptr %call.i, i64 72
  store ptr %7, ptr %site7.i, align 8
  %29 = load i64, ptr %run_id.i, align 8
  %run_id9.i = getelementptr inbounds i8, ptr %call.i, i64 80
  store i64 %29, ptr %run_id9.i, align 8
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %thread.i)
  %call10.i = call i32 @pthread_create(ptr noundef nonnull %thread.i, ptr noundef null, ptr noundef nonnull @work_and_complete_the_future, ptr noundef nonnull %call.i)
  %cmp.i = icmp eq i32 %call10.i, 0
  br i1 %cmp.i, label %if.then11.i, label %if.else.i

if.then11.i:
  %30 = load ptr, ptr %thread.i, align 8
  %call12.i = call i32 @pthread_detach(ptr noundef %30)
  br label %if.end14.i

if.else.i:
  %call13.i = call ptr @work_and_complete_the_future(ptr noundef nonnull %call.i)
  br label %if.end14.i

if.end14.i:
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %thread.i)
  br label %run_on_a_new_thread.exit

run_on_a_new_thread.exit:
  call void @llvm.lifetime.end.p0(i64 24, ptr nonnull %created.i)
  call void @llvm.lifetime.end.p0(i64 32, ptr nonnull %run.i)
  br label %cleanup16

cond.false:
  call void @llvm.lifetime.start.p0(i64 32, ptr nonnull %.compoundliteral.i.i37)
  call void @llvm.lifetime.start.p0(i64 8, ptr nonnull %size.i.i)
  store i64 1, ptr %size.i.i, align 8
  %31 = load ptr, ptr %api, align 8
  %XLA_FFI_ThreadPool_NumThreads.i.i = getelementptr inbounds i8, ptr %31, i64 144
  %32 = load ptr, ptr %XLA_FFI_ThreadPool_NumThreads.i.i, align 8
  store i64 32, ptr %.compoundliteral.i.i37, align 8
  %extension_start.i.i38 = getelementptr inbounds i8, ptr %.compoundliteral.i.i37, i64 8
  store ptr null, ptr %extension_start.i.i38, align 8
  %ctx.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i.i37, i64 16
  %33 = load ptr, ptr %ctx1, align 8
  store ptr %33, ptr %ctx.i.i, align 8
  %num_threads.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i.i37, i64 24
  store ptr %size.i.i, ptr %num_threads.i.i, align 8
  %call.i.i = call ptr %32(ptr noundef nonnull %.compoundliteral.i.i37)
  call void @llvm.lifetime.start.p0(i64 24, ptr nonnull %.compoundliteral.i.i.i)
  %tobool.not.i.i.i = icmp eq ptr %call.i.i, null
  br i1 %tobool.not.i.i.i, label %pool_size.exit.i, label %if.then.i.i.i

if.then.i.i.i:
  %XLA_FFI_Error_Destroy.i.i.i = getelementptr inbounds i8, ptr %31, i64 64
  %34 = load ptr, ptr %XLA_FFI_Error_Destroy.i.i.i, align 8
  store i64 24, ptr %.compoundliteral.i.i.i, align 8
  %extension_start.i.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i.i.i, i64 8
  store ptr null, ptr %extension_start.i.i.i, align 8
  %error1.i.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i.i.i, i64 16
  store ptr %call.i.i, ptr %error1.i.i.i, align 8
  call void %34(ptr noundef nonnull %.compoundliteral.i.i.i)
  br label %pool_size.exit.i

pool_size.exit.i:
  call void @llvm.lifetime.end.p0(i64 24, ptr nonnull %.compoundliteral.i.i.i)
  %35 = load i64, ptr %size.i.i, align 8
  %cond.i.i = call i64 @llvm.smax.i64(i64 %35, i64 1)
  call void @llvm.lifetime.end.p0(i64 8, ptr nonnull %size.i.i)
  call void @llvm.lifetime.end.p0(i64 32, ptr nonnull %.compoundliteral.i.i37)
  %36 = load ptr, ptr %kernel21.i, align 8
  %useful_threads.i = getelementptr inbounds i8, ptr %36, i64 40
  %37 = load i64, ptr %useful_threads.i, align 8
  %cond.i18.i = call noundef i64 @llvm.umin.i64(i64 %cond.i.i, i64 %37)
  %38 = load i64, ptr %programs.i, align 8
  %mul.i40 = shl i64 %cond.i18.i, 5
  %div.i = udiv i64 %38, %mul.i40
  %cond.i19.i = call noundef i64 @llvm.umax.i64(i64 %div.i, i64 1)
  store i64 %cond.i19.i, ptr %programs_per_turn.i, align 8
  %cond.i20.i = call noundef i64 @llvm.umin.i64(i64 %cond.i18.i, i64 %38)
  call void @llvm.lifetime.start.p0(i64 40, ptr nonnull %.compoundliteral.i22.i)
  %cmp14.i.i = icmp ugt i64 %cond.i20.i, 1
  br i1 %cmp14.i.i, label %for.body.lr.ph.i.i, label %recruit.exit.i

for.body.lr.ph.i.i:
  %extension_start.i24.i = getelementptr inbounds i8, ptr %.compoundliteral.i22.i, i64 8
  %ctx.i25.i = getelementptr inbounds i8, ptr %.compoundliteral.i22.i, i64 16
  %task.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i22.i, i64 24
  %data.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i22.i, i64 32
  br label %for.body.i.i

for.cond.i.i:
  %inc.i.i = add nuw nsw i64 %recruited.015.i.i, 1
  %exitcond.not.i.i = icmp eq i64 %inc.i.i, %cond.i20.i
  br i1 %exitcond.not.i.i, label %recruit.exit.i, label %for.body.i.i

for.body.i.i:
  %recruited.015.i.i = phi i64 [ 1, %for.body.lr.ph.i.i ], [ %inc.i.i, %for.cond.i.i ]
  %39 = atomicrmw add ptr %call.i, i64 1 seq_cst, align 8
  %40 = load ptr, ptr %api, align 8
  %XLA_FFI_ThreadPool_Schedule.i.i = getelementptr inbounds i8, ptr %40, i64 136
  %41 = load ptr, ptr %XLA_FFI_ThreadPool_Schedule.i.i, align 8
  store i64 40, ptr %.compoundliteral.i22.i, align 8
  store ptr null, ptr %extension_start.i24.i, align 8
  %42 = load ptr, ptr %ctx1, align 8
  store ptr %42, ptr %ctx.i25.i, align 8
  store ptr @help, ptr %task.i.i, align 8
  store ptr %call.i, ptr %data.i.i, align 8
  %call.i26.i = call ptr %41(ptr noundef nonnull %.compoundliteral.i22.i)
  %tobool.not.i.i45 = icmp eq ptr %call.i26.i, null
  br i1 %tobool.not.i.i45, label %for.cond.i.i, label %ignore.exit.i.i

ignore.exit.i.i:
  %43 = load ptr, ptr %api, align 8
  call void @llvm.lifetime.start.p0(i64 24, ptr nonnull %.compoundliteral.i.i21.i)
  %XLA_FFI_Error_Destroy.i.i27.i = getelementptr inbounds i8, ptr %43, i64 64
  %44 = load ptr, ptr %XLA_FFI_Error_Destroy.i.i27.i, align 8
  store i64 24, ptr %.compoundliteral.i.i21.i, align 8
  %extension_start.i.i28.i = getelementptr inbounds i8, ptr %.compoundliteral.i.i21.i, i64 8
  store ptr null, ptr %extension_start.i.i28.i, align 8
  %error1.i.i29.i = getelementptr inbounds i8, ptr %.compoundliteral.i.i21.i, i64 16
  store ptr %call.i26.i, ptr %error1.i.i29.i, align 8
  call void %44(ptr noundef nonnull %.compoundliteral.i.i21.i)
  call void @llvm.lifetime.end.p0(i64 24, ptr nonnull %.compoundliteral.i.i21.i)
  %45 = atomicrmw sub ptr %call.i, i64 1 seq_cst, align 8
  br label %recruit.exit.i

recruit.exit.i:
  call void @llvm.lifetime.end.p0(i64 40, ptr nonnull %.compoundliteral.i22.i)
  call fastcc void @work(ptr noundef %call.i)
  %46 = load atomic i64, ptr %threads_at_work.i seq_cst, align 8
  %tobool.not3.i.i = icmp eq i64 %46, 0
  br i1 %tobool.not3.i.i, label %wait_for_helpers.exit.i, label %for.body.i30.i

for.body.i30.i:
  %looks.04.i.i = phi i64 [ %inc.i31.i, %for.inc.i.i ], [ 0, %recruit.exit.i ]
  %cmp.i.i42 = icmp ult i64 %looks.04.i.i, 1024
  br i1 %cmp.i.i42, label %if.then.i.i44, label %if.else.i.i

if.then.i.i44:
  %call.i33.i = call i32 @sched_yield()
  br label %for.inc.i.i

if.else.i.i:
  %call1.i.i = call i32 @usleep(i32 noundef 50)
  br label %for.inc.i.i

for.inc.i.i:
  %inc.i31.i = add i64 %looks.04.i.i, 1
  %47 = load atomic i64, ptr %threads_at_work.i seq_cst, align 8
  %tobool.not.i32.i = icmp eq i64 %47, 0
  br i1 %tobool.not.i32.i, label %wait_for_helpers.exit.i, label %for.body.i30.i

wait_for_helpers.exit.i:
  %48 = load atomic i64, ptr %ran_out_of_memory.i seq_cst, align 8
  %tobool.not.i43 = icmp eq i64 %48, 0
  %49 = atomicrmw sub ptr %call.i, i64 1 seq_cst, align 8
  %cmp.i34.i = icmp eq i64 %49, 1
  br i1 %cmp.i34.i, label %if.then.i35.i, label %let_go.exit.i

if.then.i35.i:
  call void @free(ptr noundef nonnull %call.i)
  br label %let_go.exit.i

let_go.exit.i:
  br i1 %tobool.not.i43, label %cleanup16, label %cond.true.i

cond.true.i:
  %50 = load ptr, ptr %api, align 8
  call void @llvm.lifetime.start.p0(i64 32, ptr nonnull %.compoundliteral.i36.i)
  %XLA_FFI_Error_Create.i.i = getelementptr inbounds i8, ptr %50, i64 48
  %51 = load ptr, ptr %XLA_FFI_Error_Create.i.i, align 8
  store i64 28, ptr %.compoundliteral.i36.i, align 8
  %extension_start.i37.i = getelementptr inbounds i8, ptr %.compoundliteral.i36.i, i64 8
  store ptr null, ptr %extension_start.i37.i, align 8
  %message.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i36.i, i64 16
  store ptr @.str, ptr %message.i.i, align 8
  %errc.i.i = getelementptr inbounds i8, ptr %.compoundliteral.i36.i, i64 24
  store i32 8, ptr %errc.i.i, align 8
  %call.i38.i = call ptr %51(ptr noundef nonnull %.compoundliteral.i36.i)
  call void @llvm.lifetime.end.p0(i64 32, ptr nonnull %.compoundliteral.i36.i)
  br label %cleanup16

cleanup16:
  %retval.1 = phi ptr [ %call2, %if.end ], [ %call.i32, %if.then8 ], [ %call3.i, %run_on_a_new_thread.exit ], [ %call.i38.i, %cond.true.i ], [ null, %let_go.exit.i ]
  call void @llvm.lifetime.end.p0(i64 48, ptr nonnull %found)
  br label %return

return:
  %retval.2 = phi ptr [ %retval.1, %cleanup16 ], [ null, %answered_a_question.exit ]
  ret ptr %retval.2
}

declare void @llvm.memcpy.p0.p0.i64(ptr noalias nocapture writeonly, ptr noalias nocapture readonly, i64, i1 immarg)

declare i32 @pthread_create(ptr noundef, ptr noundef, ptr noundef, ptr noundef) local_unnamed_addr

define internal noundef ptr @work_and_complete_the_future(ptr noundef %argument) {
entry:
  %.compoundliteral.i22 = alloca %struct.XLA_FFI_Error_Destroy_Args, align 8
  %.compoundliteral.i20 = alloca %struct.XLA_FFI_Error_Destroy_Args, align 8
  %.compoundliteral.i = alloca %struct.XLA_FFI_Error_Create_Args, align 8
  %.compoundliteral = alloca %struct.XLA_FFI_Future_SetError_Args, align 8
  %.compoundliteral5 = alloca %struct.XLA_FFI_Future_SetAvailable_Args, align 8
  %api1 = getelementptr inbounds i8, ptr %argument, i64 56
  %0 = load ptr, ptr %api1, align 8
  tail call fastcc void @work(ptr noundef %argument)
  %ran_out_of_memory = getelementptr inbounds i8, ptr %argument, i64 24
  %1 = load atomic i64, ptr %ran_out_of_memory seq_cst, align 8
  %tobool.not = icmp eq i64 %1, 0
  br i1 %tobool.not, label %if.else, label %if.then

if.then:
  call void @llvm.lifetime.start.p0(i64 32, ptr nonnull %.compoundliteral.i)
  %XLA_FFI_Error_Create.i = getelementptr inbounds i8, ptr %0, i64 48
  %2 = load ptr, ptr %XLA_FFI_Error_Create.i, align 8
  store i64 28, ptr %.compoundliteral.i, align 8
  %extension_start.i = getelementptr inbounds i8, ptr %.compoundliteral.i, i64 8
  store ptr null, ptr %extension_start.i, align 8
  %message.i = getelementptr inbounds i8, ptr %.compoundliteral.i, i64 16
  store ptr @.str, ptr %message.i, align 8
  %errc.i = getelementptr inbounds i8, ptr %.compoundliteral.i, i64 24
  store i32 8, ptr %errc.i, align 8
  %call.i = call ptr %2(ptr noundef nonnull %.compoundliteral.i)
  call void @llvm.lifetime.end.p0(i64 32, ptr nonnull %.compoundliteral.i)
  %XLA_FFI_Future_SetError = getelementptr inbounds i8, ptr %0, i64 168
  %3 = load ptr, ptr %XLA_FFI_Future_SetError, align 8
  store i64 32, ptr %.compoundliteral, align 8
  %extension_start = getelementptr inbounds i8, ptr %.compoundliteral, i64 8
  store ptr null, ptr %extension_start, align 8
  %future = getelementptr inbounds i8, ptr %.compoundliteral, i64 16
  %future2 = getelementptr inbounds i8, ptr %argument, i64 64
  %4 = load ptr, ptr %future2, align 8
  store ptr %4, ptr %future, align 8
  %error3 = getelementptr inbounds i8, ptr %.compoundliteral, i64 24
  store ptr %call.i, ptr %error3, align 8
  %call4 = call ptr %3(ptr noundef nonnull %.compoundliteral)
  call void @llvm.lifetime.start.p0(i64 24, ptr nonnull %.compoundliteral.i20)
  %tobool.not.i = icmp eq ptr %call4, null
  br i1 %tobool.not.i, label %ignore.exit, label %if.then.i

if.then.i:
  %XLA_FFI_Error_Destroy.i = getelementptr inbounds i8, ptr %0, i64 64
  %5 = load ptr, ptr %XLA_FFI_Error_Destroy.i, align 8
  store i64 24, ptr %.compoundliteral.i20, align 8
  %extension_start.i21 = getelementptr inbounds i8, ptr %.compoundliteral.i20, i64 8
  store ptr null, ptr %extension_start.i21, align 8
  %error1.i = getelementptr inbounds i8, ptr %.compoundliteral.i20, i64 16
  store ptr %call4, ptr %error1.i, align 8
  call void %5(ptr noundef nonnull %.compoundliteral.i20)
  br label %ignore.exit

ignore.exit:
  call void @llvm.lifetime.end.p0(i64 24, ptr nonnull %.compoundliteral.i20)
  br label %if.end

if.else:
  %XLA_FFI_Future_SetAvailable = getelementptr inbounds i8, ptr %0, i64 160
  %6 = load ptr, ptr %XLA_FFI_Future_SetAvailable, align 8
  store i64 24, ptr %.compoundliteral5, align 8
  %extension_start7 = getelementptr inbounds i8, ptr %.compoundliteral5, i64 8
  store ptr null, ptr %extension_start7, align 8
  %future8 = getelementptr inbounds i8, ptr %.compoundliteral5, i64 16
  %future9 = getelementptr inbounds i8, ptr %argument, i64 64
  %7 = load ptr, ptr %future9, align 8
  store ptr %7, ptr %future8, align 8
  %call10 = call ptr %6(ptr noundef nonnull %.compoundliteral5)
  call void @llvm.lifetime.start.p0(i64 24, ptr nonnull %.compoundliteral.i22)
  %tobool.not.i23 = icmp eq ptr %call10, null
  br i1 %tobool.not.i23, label %ignore.exit28, label %if.then.i24

if.then.i24:
  %XLA_FFI_Error_Destroy.i25 = getelementptr inbounds i8, ptr %0, i64 64
  %8 = load ptr, ptr %XLA_FFI_Error_Destroy.i25, align 8
  store i64 24, ptr %.compoundliteral.i22, align 8
  %extension_start.i26 = getelementptr inbounds i8, ptr %.compoundliteral.i22, i64 8
  store ptr null, ptr %extension_start.i26, align 8
  %error1.i27 = getelementptr inbounds i8, ptr %.compoundliteral.i22, i64 16
  store ptr %call10, ptr %error1.i27, align 8
  call void %8(ptr noundef nonnull %.compoundliteral.i22)
  br label %ignore.exit28

ignore.exit28:
  call void @llvm.lifetime.end.p0(i64 24, ptr nonnull %.compoundliteral.i22)
  br label %if.end

if.end:
  %9 = atomicrmw sub ptr %argument, i64 1 seq_cst, align 8
  %cmp.i = icmp eq i64 %9, 1
  br i1 %cmp.i, label %if.then.i29, label %let_go.exit

if.then.i29:
  call void @free(ptr noundef nonnull %argument)
  br label %let_go.exit

let_go.exit:
  ret ptr null
}

declare i32 @pthread_detach(ptr noundef) local_unnamed_addr

define internal fastcc void @work(ptr noundef %job) unnamed_addr {
entry:
  %threads_at_work = getelementptr inbounds i8, ptr %job, i64 8
  %0 = atomicrmw add ptr %threads_at_work, i64 1 seq_cst, align 8
  %next_program.i = getelementptr inbounds i8, ptr %job, i64 16
  %programs_per_turn.i = getelementptr inbounds i8, ptr %job, i64 40
  %1 = load i64, ptr %programs_per_turn.i, align 8
  %2 = atomicrmw add ptr %next_program.i, i64 %1 seq_cst, align 8
  %programs = getelementptr inbounds i8, ptr %job, i64 32
  %3 = load i64, ptr %programs, align 8
  %cmp = icmp ult i64 %2, %3
  br i1 %cmp, label %if.then, label %if.end

if.then:
  %kernel1.i = getelementptr inbounds i8, ptr %job, i64 48
  %4 = load ptr, ptr %kernel1.i, align 8
  %workspace_bytes.i = getelementptr inbounds i8, ptr %4, i64 24
  %5 = load i64, ptr %workspace_bytes.i, align 8
  %call.i = tail call ptr @aligned_alloc(i64 noundef 64, i64 noundef %5)
  %tobool.not.i = icmp eq ptr %call.i, null
  br i1 %tobool.not.i, label %if.then.i, label %if.end.i

if.then.i:
  %ran_out_of_memory.i = getelementptr inbounds i8, ptr %job, i64 24
  store atomic i64 1, ptr %ran_out_of_memory.i seq_cst, align 8
  %6 = load i64, ptr %programs, align 8
  store atomic i64 %6, ptr %next_program.i seq_cst, align 8
  br label %if.end

if.end.i:
  %filled_bytes.i = getelementptr inbounds i8, ptr %4, i64 32
  %7 = load i64, ptr %filled_bytes.i, align 8
  tail call void @llvm.memset.p0.i64(ptr nonnull align 1 %call.i, i8 -1, i64 %7, i1 false)
  %8 = load i64, ptr %programs, align 8
  %cmp28.i = icmp ugt i64 %8, %2
  br i1 %cmp28.i, label %for.body.lr.ph.i, label %for.end.i

for.body.lr.ph.i:
  %run.i = getelementptr inbounds i8, ptr %4, i64 8
  %arrays.i = getelementptr inbounds i8, ptr %job, i64 88
  br label %for.body.i

for.body.i:
  %9 = phi i64 [ %8, %for.body.lr.ph.i ], [ %15, %if.end7.i ]
  %first.addr.029.i = phi i64 [ %2, %for.body.lr.ph.i ], [ %14, %if.end7.i ]
  %10 = load i64, ptr %programs_per_turn.i, align 8
  %add.i = add i64 %10, %first.addr.029.i
  %cond.i.i = tail call noundef i64 @llvm.umin.i64(i64 %add.i, i64 %9)
  %11 = load ptr, ptr %run.i, align 8
  %call4.i = tail call i32 %11(ptr noundef nonnull %arrays.i, ptr noundef nonnull %call.i, i64 noundef %first.addr.029.i, i64 noundef %cond.i.i)
  %and.i = and i32 %call4.i, 1
  %tobool5.not.i = icmp eq i32 %and.i, 0
  br i1 %tobool5.not.i, label %if.end7.i, label %if.then6.i

if.then6.i:
  %12 = load i64, ptr %programs, align 8
  store atomic i64 %12, ptr %next_program.i seq_cst, align 8
  br label %if.end7.i

if.end7.i:
  %13 = load i64, ptr %programs_per_turn.i, align 8
  %14 = atomicrmw add ptr %next_program.i, i64 %13 seq_cst, align 8
  %15 = load i64, ptr %programs, align 8
  %cmp.i = icmp ult i64 %14, %15
  br i1 %cmp.i, label %for.body.i, label %for.end.i

for.end.i:
  tail call void @free(ptr noundef nonnull %call.i)
  br label %if.end

if.end:
  %16 = atomicrmw sub ptr %threads_at_work, i64 1 seq_cst, align 8
  ret void
}

declare ptr @aligned_alloc(i64 noundef, i64 noundef) local_unnamed_addr

declare void @llvm.memset.p0.i64(ptr nocapture writeonly, i8, i64, i1 immarg)

define internal void @help(ptr noundef %job) {
entry:
  tail call fastcc void @work(ptr noundef %job)
  %0 = atomicrmw sub ptr %job, i64 1 seq_cst, align 8
  %cmp.i = icmp eq i64 %0, 1
  br i1 %cmp.i, label %if.then.i, label %let_go.exit

if.then.i:
  tail call void @free(ptr noundef %job)
  br label %let_go.exit

let_go.exit:
  ret void
}

declare i32 @sched_yield() local_unnamed_addr

declare i32 @usleep(i32 noundef) local_unnamed_addr

declare i64 @llvm.umin.i64(i64, i64)

declare i64 @llvm.smax.i64(i64, i64)

declare i64 @llvm.umax.i64(i64, i64)
