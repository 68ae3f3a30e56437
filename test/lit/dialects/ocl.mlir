// RUN: %opt

// Each rule of each verifier of the ocl dialect, broken once.

func.func @main(%a: memref<2x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>, %b: index) {
  // expected-error @below {{needs a buffer}}
  %0 = "ocl.load"(%a, %b) {aligned = 0} : (memref<2x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>, index) -> f32
  return
}

// -----

func.func @main(%a: memref<4xi32>, %b: index) {
  // expected-error @below {{cannot convert between int32 and float32}}
  %0 = "ocl.load"(%a, %b) {aligned = 0} : (memref<4xi32>, index) -> f32
  return
}

// -----

func.func @main(%a: vector<4xf16>, %b: memref<4xf32>, %c: index) {
  // expected-error @below {{cannot convert between float32 and float16}}
  "ocl.store"(%a, %b, %c) {aligned = 1} : (vector<4xf16>, memref<4xf32>, index) -> ()
  return
}

// -----

func.func @main(%a: memref<4xf32>, %b: index, %c: index) {
  // expected-error @below {{needs a texture and a vector<4xf32>}}
  %0 = "ocl.read_image"(%a, %b, %c) : (memref<4xf32>, index, index) -> vector<4xf32>
  return
}

// -----

func.func @main(%a: vector<2xf32>, %b: memref<2x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>, %c: index, %d: index) {
  // expected-error @below {{needs a texture and a vector<4xf32>}}
  "ocl.write_image"(%a, %b, %c, %d) : (vector<2xf32>, memref<2x8xf32, #mem.layout<{space = "texture", axis = 1, block = 4, width = 2}>>, index, index) -> ()
  return
}

// -----

func.func @main(%a: memref<4xf32>, %b: index, %c: memref<4xf32>, %d: index, %e: i1) {
  // expected-error @below {{needs a global buffer to copy from and local memory to copy to}}
  "ocl.copy_async"(%a, %b, %c, %d, %e, %e) {bytes = 16} : (memref<4xf32>, index, memref<4xf32>, index, i1, i1) -> ()
  return
}

// -----

func.func @main(%a: memref<4xi64>, %b: index) {
  // expected-error @below {{needs signals of i64 in local memory}}
  "ocl.arrive"(%a, %b) {count = 1} : (memref<4xi64>, index) -> ()
  return
}

// -----

func.func @main() {
  // expected-error @below {{needs rows that lie a multiple of 16 bytes apart}}
  %0 = "ocl.describe_box"() {rows = 64, row = 128, stride = 200} : () -> i64
  return
}

// -----

func.func @main() {
  // expected-error @below {{needs a multiple of 8 from 24 to 256}}
  "ocl.set_registers"() {count = 100, grows = 1} : () -> ()
  return
}

// -----

func.func @main(%a: memref<256xf16>, %b: index) {
  // expected-error @below {{needs local memory and gives a vector<4xi32>}}
  %0 = "ocl.load_matrices"(%a, %b) : (memref<256xf16>, index) -> vector<4xi32>
  return
}

// -----

func.func @main(%a: vector<4xf32>, %b: vector<4xi32>) {
  // expected-error @below {{needs fragments of integers that hold the operands' bits}}
  %0 = "ocl.mma"(%a, %b, %a) {unit = "mma"} : (vector<4xf32>, vector<4xi32>, vector<4xf32>) -> vector<4xf32>
  return
}

// -----

func.func @main(%a: memref<256xf32>, %b: index) {
  // expected-error @below {{needs local memory and gives a vector<8xi16> or a vector<8xi32>}}
  %0 = "ocl.load_block"(%a, %b) : (memref<256xf32>, index) -> vector<8xi32>
  return
}

// -----

func.func @main(%a: f32) {
  // expected-error @below {{and a mask below its width}}
  %0 = "ocl.exchange"(%a) {form = "intel_shuffle", mask = 8} : (f32) -> f32
  return
}

// -----

func.func @main(%a: vector<16xi32>) {
  // expected-error @below {{takes 4 or 8 words in the form 'x86_pairs'}}
  %0 = "ocl.dot"(%a, %a, %a) {form = "x86_pairs"} : (vector<16xi32>, vector<16xi32>, vector<16xi32>) -> vector<16xi32>
  return
}

// -----

func.func @main(%words: vector<4xi32>) {
  // expected-error @below {{needs operands and a result of vector<8xi32>}}
  %0 = "ocl.add_halves"(%words) : (vector<4xi32>) -> vector<4xi32>
  return
}
