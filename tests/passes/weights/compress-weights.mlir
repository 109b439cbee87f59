// RUN: pyqpipe opt %s --passes compress-weights | filecheck %s

!x = !torch.vtensor<[1,2],f32>
!w = !torch.vtensor<[2,2],f32>

// CHECK-LABEL: @affine(
func.func @affine(%x: !x) -> !x {
  // CHECK-NEXT: [[CODES:%.+]] = "qpipe.weight"() {bits = 4 : i64, key = "w.codes", value = dense<{{.}}[7, -7], [2, 1]]>
  // CHECK-NEXT: [[SCALE:%.+]] = "qpipe.weight"() {key = "w.scale", value = dense<{{.}}[1.000000e+00, 2.000000e+00]]>
  // CHECK-NEXT: [[W:%.+]] = "qpipe.constexpr_affine_dequantize"([[CODES]], [[SCALE]]) {block = [0, 1]
  // CHECK-NEXT: "onnx.MatMul"(%arg0, [[W]])
  %w = "qpipe.weight"() {key = "w", qpipe.encoding = {method = "affine", bits = 4, block = [0, 1]}, value = [[7.0, -14.0], [2.2, 1.9]]} : () -> !w loc("w")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !x loc("y")
  return %y : !x
}

// CHECK-LABEL: @a_table(
func.func @a_table(%x: !x) -> !x {
  // CHECK-NEXT: [[INDICES:%.+]] = "qpipe.weight"() {bits = 1 : i64, key = "w.indices", value = dense<{{.}}[0, 1], [1, 0]]>
  // CHECK-NEXT: [[TABLE:%.+]] = "qpipe.weight"() {key = "w.table", value = dense<{{.*}}-3.000000e+00], [5.000000e+00]
  // CHECK-NEXT: "qpipe.constexpr_lut_to_dense"([[INDICES]], [[TABLE]])
  %w = "qpipe.weight"() {key = "w", qpipe.encoding = {method = "palettize", bits = 1, block = [0, 0]}, value = [[-3.0, 5.0], [5.0, -3.0]]} : () -> !w loc("w")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !x loc("y")
  return %y : !x
}

// CHECK-LABEL: @pruned_float16(
func.func @pruned_float16(%x: !x) -> !x {
  // CHECK-NEXT: [[MASK:%.+]] = "qpipe.weight"() {bits = 1 : i64, key = "w.float16.mask", value = dense<{{.}}[0, 1], [1, 0]]>
  // CHECK-NEXT: [[KEPT:%.+]] = "qpipe.weight"() {key = "w.float16", value = dense<[4.000000e+00, -3.000000e+00]> : tensor<2xf16>
  // CHECK-NEXT: [[DENSE:%.+]] = "qpipe.constexpr_sparse_to_dense"([[MASK]], [[KEPT]])
  // CHECK-NEXT: "qpipe.constexpr_cast"([[DENSE]])
  %w = "qpipe.weight"() {key = "w", qpipe.encoding = {method = "float16", bits = 16, block = [0, 0], prune = "magnitude", prune_level = 0.5 : f32}, value = [[0.5, 4.0], [-3.0, 0.25]]} : () -> !w loc("w")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !x loc("y")
  return %y : !x
}

// CHECK-LABEL: @without_a_plan_a_weight_stays(
func.func @without_a_plan_a_weight_stays(%x: !x) -> !x {
  // CHECK-NEXT: [[W:%.+]] = "qpipe.weight"() {key = "w",
  // CHECK-NEXT: "onnx.MatMul"(%arg0, [[W]])
  %w = "qpipe.weight"() {key = "w", value = 0.5} : () -> !w loc("w")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !x loc("y")
  return %y : !x
}
