// RUN: pyqpipe opt %s --passes correct-biases | filecheck %s

// For inputs with the means [1, 2], these weights give [1, 4]. The float model gave [1.5, 3].

!rows = !torch.vtensor<[?,2],f32>
!weight = !torch.vtensor<[2,2],f32>
!vector = !torch.vtensor<[2],f32>
#means = {input = dense<[1.0, 2.0]> : tensor<2xf32>, result = dense<[1.5, 3.0]> : tensor<2xf32>}

// CHECK-LABEL: @a_gemm_takes_beta_into_its_new_bias(
func.func @a_gemm_takes_beta_into_its_new_bias(%x: !rows) -> !rows {
  // CHECK: [[BIAS:%.+]] = "qpipe.weight"{{.*}}dense<[2.050000e+01, 1.900000e+01]>
  // CHECK-NEXT: "onnx.Gemm"(%arg0, {{%.+}}, [[BIAS]]) :
  %w = "qpipe.weight"() {key = "w", value = [[1.0, 0.0], [0.0, 2.0]]} : () -> !weight
  %b = "qpipe.weight"() {key = "b", value = 10.0} : () -> !vector
  %y = torch.operator "onnx.Gemm"(%x, %w, %b) {qpipe.means = #means, torch.onnx.beta = 2.0 : f32} : (!rows, !weight, !vector) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @the_add_after_a_matmul_is_its_bias(
func.func @the_add_after_a_matmul_is_its_bias(%x: !rows) -> !rows {
  // CHECK: [[Y:%.+]] = torch.operator "onnx.MatMul"
  // CHECK-NEXT: [[BIAS:%.+]] = "qpipe.weight"{{.*}}dense<[1.050000e+01, 9.000000e+00]>
  // CHECK-NEXT: [[SUM:%.+]] = torch.operator "onnx.Add"([[BIAS]], [[Y]])
  // CHECK-NEXT: return [[SUM]]
  %w = "qpipe.weight"() {key = "w", value = [[1.0, 0.0], [0.0, 2.0]]} : () -> !weight
  %b = "qpipe.weight"() {key = "b", value = 10.0} : () -> !vector
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.means = #means} : (!rows, !weight) -> !rows
  %sum = torch.operator "onnx.Add"(%b, %y) : (!vector, !rows) -> !rows
  return %sum : !rows
}

// CHECK-LABEL: @a_matmul_without_a_bias_gets_one(
func.func @a_matmul_without_a_bias_gets_one(%x: !rows) -> !rows {
  // CHECK: [[Y:%.+]] = torch.operator "onnx.MatMul"
  // CHECK-NEXT: [[BIAS:%.+]] = "qpipe.weight"{{.*}}dense<[5.000000e-01, -1.000000e+00]>
  // CHECK-NEXT: [[SUM:%.+]] = torch.operator "onnx.Add"([[Y]], [[BIAS]]) {qpipe.names = ["y"]}
  // CHECK-NEXT: return [[SUM]]
  %w = "qpipe.weight"() {key = "w", value = [[1.0, 0.0], [0.0, 2.0]]} : () -> !weight
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.means = #means, qpipe.names = ["y"]} : (!rows, !weight) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @a_computed_bias_stays(
func.func @a_computed_bias_stays(%x: !rows, %b: !vector) -> !rows {
  // CHECK: "onnx.Gemm"(%arg0, {{%.+}}, %arg1) :
  // CHECK: Notice: dense: keeps its bias uncorrected
  %w = "qpipe.weight"() {key = "w", value = [[1.0, 0.0], [0.0, 2.0]]} : () -> !weight
  %y = torch.operator "onnx.Gemm"(%x, %w, %b) {qpipe.means = #means} : (!rows, !weight, !vector) -> !rows loc("dense")
  return %y : !rows
}
