// RUN: texelc-translate --emit-opencl %s | FileCheck %s

!image = memref<2x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>

// What a kernel only reads is const. Aligned vectors move through a cast, and others through vload and vstore.
// CHECK-LABEL: void buffers(
// CHECK-NEXT: __global const float* restrict [[IN:p[0-9]+]],
// CHECK-NEXT: __global half* restrict [[OUT:p[0-9]+]]) {
// CHECK-NEXT: const int [[I:v[0-9]+]] = (int)get_group_id(0);
// CHECK-NEXT: const float4 [[A:v[0-9]+]] = *(__global const float4*)([[IN]] + 4);
// CHECK-NEXT: const float4 [[B:v[0-9]+]] = vload4(0, [[IN]] + [[I]]);
// CHECK-NEXT: const float4 [[SUM:v[0-9]+]] = [[A]] + [[B]];
// CHECK-NEXT: vstore_half4_rte([[SUM]], 0, [[OUT]] + [[I]]);
gpu.module @first {
  gpu.func @buffers(%in: memref<8xf32>, %out: memref<8xf16>) kernel attributes {known_block_size = array<i32: 1, 1, 1>} {
    %i = gpu.block_id x
    %four = arith.constant 4 : index
    %a = "ocl.load"(%in, %four) {aligned = 1} : (memref<8xf32>, index) -> vector<4xf32>
    %b = "ocl.load"(%in, %i) {aligned = 0} : (memref<8xf32>, index) -> vector<4xf32>
    %sum = arith.addf %a, %b : vector<4xf32>
    "ocl.store"(%sum, %out, %i) {aligned = 0} : (vector<4xf32>, memref<8xf16>, index) -> ()
    gpu.return
  }
}

// CHECK: reqd_work_group_size(2, 1, 1)
// CHECK-LABEL: void images(
// CHECK-NEXT: __read_only image2d_t [[IN:p[0-9]+]],
// CHECK-NEXT: __write_only image2d_t [[OUT:p[0-9]+]]) {
// CHECK-NEXT: const int [[X:v[0-9]+]] = (int)get_local_id(0);
// CHECK-NEXT: const float4 [[TEXEL:v[0-9]+]] = read_imagef([[IN]], nearest, (int2)([[X]], 1));
// CHECK-NEXT: write_imagef([[OUT]], (int2)(1, [[X]]), [[TEXEL]]);
gpu.module @second {
  gpu.func @images(%in: !image, %out: !image) kernel attributes {known_block_size = array<i32: 2, 1, 1>} {
    %x = gpu.thread_id x
    %one = arith.constant 1 : index
    %texel = "ocl.read_image"(%in, %x, %one) : (!image, index, index) -> vector<4xf32>
    "ocl.write_image"(%texel, %out, %one, %x) : (vector<4xf32>, !image, index, index) -> ()
    gpu.return
  }
}

// Carried values that swap go through temporaries. Integers are unsigned, and a signed op reinterprets them.
// CHECK-LABEL: void loop(
// CHECK: __local uint a{{[0-9]+}}[4]
// CHECK: uint [[A:v[0-9]+]] = ((uint)4294967295u);
// CHECK-NEXT: uint [[B:v[0-9]+]] = ((uint)2u);
// CHECK-NEXT: for (int [[I:v[0-9]+]] = 0; [[I]] < 3; [[I]] += 1) {
// CHECK-NEXT: barrier(CLK_LOCAL_MEM_FENCE);
// CHECK-NEXT: const uint [[OLD_B:t[0-9]+]] = [[B]];
// CHECK-NEXT: const uint [[OLD_A:t[0-9]+]] = [[A]];
// CHECK-NEXT: [[A]] = [[OLD_B]];
// CHECK-NEXT: [[B]] = [[OLD_A]];
// CHECK-NEXT: }
// CHECK-NEXT: (uint)(as_int([[A]]) / as_int([[B]]));
gpu.module @third {
  gpu.func @loop(%out: memref<1xi32>) kernel attributes {known_block_size = array<i32: 1, 1, 1>} {
    %local = memref.alloca() : memref<4xi32, #gpu.address_space<workgroup>>
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %three = arith.constant 3 : index
    %minus = arith.constant -1 : i32
    %two = arith.constant 2 : i32
    %a, %b = scf.for %i = %zero to %three step %one iter_args(%p = %minus, %q = %two) -> (i32, i32) {
      gpu.barrier
      scf.yield %q, %p : i32, i32
    }
    %quotient = arith.divsi %a, %b : i32
    "ocl.store"(%quotient, %out, %zero) {aligned = 0} : (i32, memref<1xi32>, index) -> ()
    gpu.return
  }
}
