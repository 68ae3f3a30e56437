// RUN: %opt --fuse --regions --bufferize --assign-spaces | FileCheck %s

// On request, weights and temporaries move. A row of a weight holds four of its columns. The ports stay.
// CHECK-LABEL: func.func @main(%arg0: memref<8x8xf32>, %arg1: memref<8x8xf32>)
// CHECK: "mem.pack"{{.*}} space = "texture:weight", width = 8
// CHECK: "mem.alloc"{{.*}}<{axis = 1 : i64, block = 4 : i64, {{.*}}space = "texture"
// CHECK: return
!t = tensor<8x8xf32>
module attributes {texelc.options = {memory = "texture"}} {
  func.func @main(%x: !t) -> !t {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
    %1 = "nn.matmul"(%0, %x) : (!t, !t) -> !t
    return %1 : !t
  }
}

// -----

// They move by default on a target where textures are faster.
// CHECK-LABEL: func.func @main(%arg0: memref<8x8xf32>, %arg1: memref<8x8xf32>)
// CHECK: "mem.pack"{{.*}} space = "texture:weight", width = 8
// CHECK: "mem.alloc"{{.*}}<{axis = 1 : i64, block = 4 : i64, {{.*}}space = "texture"
// CHECK: return
!t = tensor<8x8xf32>
module attributes {texelc.target = "adreno-650"} {
  func.func @main(%x: !t) -> !t {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
    %1 = "nn.matmul"(%0, %x) : (!t, !t) -> !t
    return %1 : !t
  }
}

// -----

// They do not where textures are slower.
// CHECK-LABEL: func.func @main
// CHECK-NOT: space = "texture
// CHECK: return
!t = tensor<8x8xf32>
module attributes {texelc.target = "mali-g610"} {
  func.func @main(%x: !t) -> !t {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
    %1 = "nn.matmul"(%0, %x) : (!t, !t) -> !t
    return %1 : !t
  }
}

// -----

// Nor if the user asks for buffers.
// CHECK-LABEL: func.func @main
// CHECK-NOT: space = "texture
// CHECK: return
!t = tensor<8x8xf32>
module attributes {texelc.target = "adreno-650", texelc.options = {memory = "buffer"}} {
  func.func @main(%x: !t) -> !t {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
    %1 = "nn.matmul"(%0, %x) : (!t, !t) -> !t
    return %1 : !t
  }
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: space = "texture
// CHECK: return
!t = tensor<8x8xf32>
module attributes {
  texelc.options = {memory = "texture"},
  texelc.target = {name = "tiny", kind = "mobile", max_image_width = 2, max_image_height = 2}
} {
  func.func @main(%x: !t) -> !t {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    // expected-remark @below {{the weight stays in a buffer: it exceeds the target's largest image}}
    // expected-remark @below {{the result stays in a buffer: it exceeds the target's largest image}}
    %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
    %1 = "nn.matmul"(%0, %x) : (!t, !t) -> !t
    return %1 : !t
  }
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: space = "texture
// CHECK: return
!t = tensor<8x8xi32>
module attributes {texelc.options = {memory = "texture"}} {
  func.func @main(%x: !t) -> !t {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    // expected-remark @below {{the result stays in a buffer: textures hold f32 and f16}}
    %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
    %1 = "nn.matmul"(%0, %x) : (!t, !t) -> !t
    return %1 : !t
  }
}

// -----

// expected-error @unknown {{the target "plain" has no images}}
!t = tensor<8x8xf32>
module attributes {texelc.options = {memory = "texture"}, texelc.target = {name = "plain", kind = "cpu"}} {
  func.func @main(%x: !t) -> !t {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
    %1 = "nn.matmul"(%0, %x) : (!t, !t) -> !t
    return %1 : !t
  }
}
