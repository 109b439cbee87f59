// RUN: pyqpipe opt %s --passes plan-weights --recipe w4 | filecheck %s

!x = !torch.vtensor<[1,64],f32>
!w = !torch.vtensor<[64,64],f32>
!small = !torch.vtensor<[64,2],f32>
!two = !torch.vtensor<[1,2],f32>
!ids = !torch.vtensor<[1],si64>

// CHECK-LABEL: @blocks_run_along_the_depth(
func.func @blocks_run_along_the_depth(%x: !x) -> !x {
  // CHECK: key = "w", qpipe.encoding = {bits = 4 : i64, block = [32, 1], method = "affine", symmetric = false}
  %w = "qpipe.weight"() {key = "w", value = 0.5} : () -> !w loc("w")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !x loc("y")
  return %y : !x
}

// CHECK-LABEL: @and_follow_a_transposed_weight(
func.func @and_follow_a_transposed_weight(%x: !x) -> !x {
  // CHECK: block = [1, 32]
  %w = "qpipe.weight"() {key = "w", value = 0.5} : () -> !w loc("w")
  %y = torch.operator "onnx.Gemm"(%x, %w) {qpipe.names = ["y"], torch.onnx.transB = 1 : si64} : (!x, !w) -> !x loc("y")
  return %y : !x
}

// CHECK-LABEL: @an_embedding_keeps_eight_bits(
func.func @an_embedding_keeps_eight_bits(%ids: !ids) -> !x {
  // CHECK: qpipe.encoding = {bits = 8 : i64, block = [1, 32], method = "affine"}
  %w = "qpipe.weight"() {key = "w", value = 0.5} : () -> !w loc("w")
  %y = torch.operator "onnx.Gather"(%w, %ids) {qpipe.names = ["y"]} : (!w, !ids) -> !x loc("y")
  return %y : !x
}

// CHECK-LABEL: @each_skip_has_its_reason(
func.func @each_skip_has_its_reason(%x: !x) -> (!two, !x, !w) {
  // CHECK-NEXT: key = "small", qpipe.skip = "it has at most 2048 elements (min_size)"
  // CHECK-NEXT: key = "mask", qpipe.skip = "it holds values that stand for infinity, as a mask does"
  // CHECK-NEXT: key = "added", qpipe.skip = "it is read by Add, not as a weight"
  %small = "qpipe.weight"() {key = "small", value = 0.5} : () -> !small loc("small")
  %mask = "qpipe.weight"() {key = "mask", value = -3.0e+38} : () -> !w loc("mask")
  %added = "qpipe.weight"() {key = "added", value = 0.5} : () -> !w loc("added")
  %a = torch.operator "onnx.MatMul"(%x, %small) {qpipe.names = ["a"]} : (!x, !small) -> !two loc("a")
  %b = torch.operator "onnx.MatMul"(%x, %mask) {qpipe.names = ["b"]} : (!x, !w) -> !x loc("b")
  %c = torch.operator "onnx.Add"(%x, %added) {qpipe.names = ["c"]} : (!x, !w) -> !w loc("c")
  return %a, %b, %c : !two, !x, !w
}
