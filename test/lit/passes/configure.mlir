// RUN: %opt --configure | FileCheck %s

// A CPU gets whole native vectors, and the weight is packed in panels for them.
// CHECK-LABEL: texelc.target = "cpu"
// CHECK: texelc.config = {{.*}}schedule = "direct"{{.*}}vector = 8 : i64}, texelc.constants = [1]
// CHECK: "mem.pack"{{.*}} -> memref<256x256xf32, #mem.layout<{axis = 1 : i64, block =
!t = tensor<256x256xf32>
!m = memref<256x256xf32>
module attributes {texelc.target = "cpu"} {
  func.func private @product(%a: !m, %b: !m, %c: !m) {
    %0 = "mem.read"(%a) : (!m) -> !t
    %1 = "mem.read"(%b) : (!m) -> !t
    %2 = "nn.matmul"(%0, %1) : (!t, !t) -> !t
    "mem.write"(%2, %c) : (!t, !m) -> ()
    return
  }
  func.func @main(%x: !m, %y: !m) {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %packed = "mem.pack"(%w) : (!t) -> !m
    call @product(%x, %packed, %y) : (!m, !m, !m) -> ()
    return
  }
}

// -----

// CHECK-LABEL: texelc.target = "desktop-gpu"
// CHECK: texelc.config = {{.*}}schedule = "tiled"
!t = tensor<256x256xf32>
!m = memref<256x256xf32>
module attributes {texelc.target = "desktop-gpu"} {
  func.func private @product(%a: !m, %b: !m, %c: !m) {
    %0 = "mem.read"(%a) : (!m) -> !t
    %1 = "mem.read"(%b) : (!m) -> !t
    %2 = "nn.matmul"(%0, %1) : (!t, !t) -> !t
    "mem.write"(%2, %c) : (!t, !m) -> ()
    return
  }
  func.func @main(%x: !m, %y: !m) {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %packed = "mem.pack"(%w) : (!t) -> !m
    call @product(%x, %packed, %y) : (!m, !m, !m) -> ()
    return
  }
}

// -----

// CHECK-LABEL: texelc.target = "mali-g610"
// CHECK: texelc.config = {{.*}}schedule = "direct"{{.*}}vector = 4 : i64
!t = tensor<256x256xf32>
!m = memref<256x256xf32>
module attributes {texelc.target = "mali-g610"} {
  func.func private @product(%a: !m, %b: !m, %c: !m) {
    %0 = "mem.read"(%a) : (!m) -> !t
    %1 = "mem.read"(%b) : (!m) -> !t
    %2 = "nn.matmul"(%0, %1) : (!t, !t) -> !t
    "mem.write"(%2, %c) : (!t, !m) -> ()
    return
  }
  func.func @main(%x: !m, %y: !m) {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %packed = "mem.pack"(%w) : (!t) -> !m
    call @product(%x, %packed, %y) : (!m, !m, !m) -> ()
    return
  }
}

// -----

// A config that is there stays, and decides the packing: two vectors of four columns.
// CHECK-LABEL: texelc.target = "cpu"
// CHECK: texelc.config = {columns = 2 : i64, schedule = "direct", vector = 4 : i64}
// CHECK: "mem.pack"{{.*}} block = 8 : i64
!t = tensor<256x256xf32>
!m = memref<256x256xf32>
module attributes {texelc.target = "cpu"} {
  func.func private @product(%a: !m, %b: !m, %c: !m) attributes {texelc.config = {schedule = "direct", vector = 4, columns = 2}} {
    %0 = "mem.read"(%a) : (!m) -> !t
    %1 = "mem.read"(%b) : (!m) -> !t
    %2 = "nn.matmul"(%0, %1) : (!t, !t) -> !t
    "mem.write"(%2, %c) : (!t, !m) -> ()
    return
  }
  func.func @main(%x: !m, %y: !m) {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %packed = "mem.pack"(%w) : (!t) -> !m
    call @product(%x, %packed, %y) : (!m, !m, !m) -> ()
    return
  }
}

// -----

!t = tensor<256x256xf32>
!m = memref<256x256xf32>
module attributes {texelc.target = "cpu"} {
  // expected-error @below {{invalid config: vector must be one of}}
  func.func private @product(%a: !m, %b: !m, %c: !m) attributes {texelc.config = {schedule = "direct", vector = 3}} {
    %0 = "mem.read"(%a) : (!m) -> !t
    %1 = "mem.read"(%b) : (!m) -> !t
    %2 = "nn.matmul"(%0, %1) : (!t, !t) -> !t
    "mem.write"(%2, %c) : (!t, !m) -> ()
    return
  }
  func.func @main(%x: !m, %y: !m) {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %packed = "mem.pack"(%w) : (!t) -> !m
    call @product(%x, %packed, %y) : (!m, !m, !m) -> ()
    return
  }
}

// -----

!t = tensor<256x256xf32>
!m = memref<256x256xf32>
module attributes {texelc.target = "cpu"} {
  // expected-error @below {{invalid config: the schedule 'window' does not apply}}
  func.func private @product(%a: !m, %b: !m, %c: !m) attributes {texelc.config = {schedule = "window"}} {
    %0 = "mem.read"(%a) : (!m) -> !t
    %1 = "mem.read"(%b) : (!m) -> !t
    %2 = "nn.matmul"(%0, %1) : (!t, !t) -> !t
    "mem.write"(%2, %c) : (!t, !m) -> ()
    return
  }
  func.func @main(%x: !m, %y: !m) {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %packed = "mem.pack"(%w) : (!t) -> !m
    call @product(%x, %packed, %y) : (!m, !m, !m) -> ()
    return
  }
}
