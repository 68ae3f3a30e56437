// RUN: %opt --inline-regions | FileCheck %s

// A function that is no region stays, and a call outside the regions gets no number.
// CHECK: module attributes {texelc.regions = 2 : i64}
// CHECK-NOT: @region
// CHECK: func.func @main
// CHECK-NEXT: %[[A:.*]] = call @step(%arg0) {texelc.region = 0 : i64}
// CHECK-NEXT: %[[B:.*]] = call @step(%[[A]]) {texelc.region = 0 : i64}
// CHECK-NEXT: %[[C:.*]] = call @step(%[[B]]) :
// CHECK-NEXT: %[[D:.*]] = call @step(%[[C]]) {texelc.region = 1 : i64}
// CHECK-NEXT: return %[[A]], %[[D]]
!t = tensor<4xf32>
func.func private @step(!t) -> !t
func.func private @region_0(%x: !t) -> (!t, !t) attributes {texelc.region} {
  %a = call @step(%x) : (!t) -> !t
  %b = call @step(%a) : (!t) -> !t
  return %a, %b : !t, !t
}
func.func private @region_1(%c: !t) -> !t attributes {texelc.region} {
  %d = call @step(%c) : (!t) -> !t
  return %d : !t
}
func.func @main(%x: !t) -> (!t, !t) {
  %a, %b = call @region_0(%x) : (!t) -> (!t, !t)
  %c = call @step(%b) : (!t) -> !t
  %d = call @region_1(%c) : (!t) -> !t
  return %a, %d : !t, !t
}
