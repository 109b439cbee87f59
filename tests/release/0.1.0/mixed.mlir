module attributes {qpipe.format = 1 : i64, qpipe.signature = "{\22inputs\22: [{\22name\22: \22image\22, \22dtype\22: \22float32\22, \22shape\22: [\22batch\22, 3, 6, 6], \22bounds\22: null}, {\22name\22: \22ids\22, \22dtype\22: \22int64\22, \22shape\22: [\22batch\22], \22bounds\22: null}], \22outputs\22: [{\22name\22: \22y\22, \22dtype\22: \22float32\22, \22shape\22: [\22batch\22, 32], \22bounds\22: null}]}", qpipe.source = "69ffe2ef03d5a017ae5a7c3cc36ac912f1a728d2ece74ec5bce2176bf9b66481", qpipe.source_bytes = 7785 : i64, qpipe.weights = "weights 1 62021220eef651658295091b108165e78246d6cc8acf4626dc4a6d197a2e76a1"} {
  func.func @main(%arg0: !torch.vtensor<[?,3,6,6],f32> loc("image"), %arg1: !torch.vtensor<[?],si64> loc("ids")) -> !torch.vtensor<[?,32],f32> attributes {qpipe.groups = {image = #qpipe.quant<"uint8", 0.0270176865 : f32, 128 : i64>, relu1_out = #qpipe.quant<"uint8", 0.0146752447 : f32, 0 : i64>}, torch.onnx_meta.opset_version = 20 : si64} {
    %0 = "qpipe.weight"() {key = "c0.codes"} : () -> !torch.vtensor<[8,3,3,3],si8> loc("c0")
    %1 = "qpipe.weight"() {key = "c0.scale"} : () -> !torch.vtensor<[8,1,1,1],f32> loc("c0")
    %2 = "qpipe.constexpr_affine_dequantize"(%0, %1) {block = [1, 0, 0, 0], operandSegmentSizes = array<i32: 1, 1, 0, 0>, qpipe.names = ["c0"], qpipe.noise = 2.20244674E-5 : f32} : (!torch.vtensor<[8,3,3,3],si8>, !torch.vtensor<[8,1,1,1],f32>) -> !torch.vtensor<[8,3,3,3],f32> loc("c0")
    %3 = "qpipe.weight"() {key = "c2.codes"} : () -> !torch.vtensor<[12,32],si8> loc("c2")
    %4 = "qpipe.weight"() {key = "c2.scale"} : () -> !torch.vtensor<[12,1],f32> loc("c2")
    %5 = "qpipe.constexpr_affine_dequantize"(%3, %4) {block = [1, 0], operandSegmentSizes = array<i32: 1, 1, 0, 0>, qpipe.names = ["c2"], qpipe.noise = 3.3961398E-5 : f32} : (!torch.vtensor<[12,32],si8>, !torch.vtensor<[12,1],f32>) -> !torch.vtensor<[12,32],f32> loc("c2")
    %6 = "qpipe.weight"() {key = "c3", qpipe.names = ["c3"]} : () -> !torch.vtensor<[32],f32> loc("c3")
    %7 = "qpipe.weight"() {key = "c4", qpipe.names = ["c4"]} : () -> !torch.vtensor<[32],f32> loc("c4")
    %8 = "qpipe.weight"() {bits = 3 : i64, key = "c5.indices"} : () -> !torch.vtensor<[32,32],ui8> loc("c5")
    %9 = "qpipe.weight"() {key = "c5.table"} : () -> !torch.vtensor<[1,2,8,1],f16> loc("c5")
    %10 = "qpipe.constexpr_lut_to_dense"(%8, %9) {block = [0, 16], qpipe.names = ["c5"], qpipe.noise = 0.0322941914 : f32, vector_axis = 1 : i64} : (!torch.vtensor<[32,32],ui8>, !torch.vtensor<[1,2,8,1],f16>) -> !torch.vtensor<[32,32],f32> loc("c5")
    %11 = "qpipe.weight"() {key = "c6", qpipe.names = ["c6"]} : () -> !torch.vtensor<[32],f32> loc("c6")
    %12 = "qpipe.quantize"(%arg0) {qpipe.names = ["image.codes"], quantization = #qpipe.quant<"uint8", 0.0270176865 : f32, 128 : i64>} : (!torch.vtensor<[?,3,6,6],f32>) -> !torch.vtensor<[?,3,6,6],ui8> loc("conv")
    %13 = "qpipe.dequantize"(%12) {qpipe.names = ["image.rounded"], quantization = #qpipe.quant<"uint8", 0.0270176865 : f32, 128 : i64>} : (!torch.vtensor<[?,3,6,6],ui8>) -> !torch.vtensor<[?,3,6,6],f32> loc("conv")
    %14 = "qpipe.weight"() {key = "conv.bias"} : () -> !torch.vtensor<[8],f32> loc("conv.bias")
    %15 = torch.operator "onnx.Conv"(%13, %2, %14) {qpipe.names = ["conv_out"]} : (!torch.vtensor<[?,3,6,6],f32>, !torch.vtensor<[8,3,3,3],f32>, !torch.vtensor<[8],f32>) -> !torch.vtensor<[?,8,4,4],f32>  loc("conv")
    %16 = torch.operator "onnx.Relu"(%15) {qpipe.names = ["relu1_out"], qpipe.spare = "relu1_out"} : (!torch.vtensor<[?,8,4,4],f32>) -> !torch.vtensor<[?,8,4,4],f32>  loc("relu1")
    %17 = torch.operator "onnx.MaxPool"(%16) {qpipe.names = ["pool_out"], torch.onnx.kernel_shape = [2 : si64, 2 : si64], torch.onnx.strides = [2 : si64, 2 : si64]} : (!torch.vtensor<[?,8,4,4],f32>) -> !torch.vtensor<[?,8,2,2],f32>  loc("pool")
    %18 = torch.operator "onnx.Flatten"(%17) {qpipe.names = ["flatten3_out"]} : (!torch.vtensor<[?,8,2,2],f32>) -> !torch.vtensor<[?,32],f32>  loc("flatten3")
    %19 = torch.operator "onnx.Gather"(%5, %arg1) {qpipe.names = ["embed_out"]} : (!torch.vtensor<[12,32],f32>, !torch.vtensor<[?],si64>) -> !torch.vtensor<[?,32],f32>  loc("embed")
    %20 = torch.operator "onnx.Add"(%18, %19) {qpipe.names = ["add5_out"]} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[?,32],f32>) -> !torch.vtensor<[?,32],f32>  loc("add5")
    %21 = torch.operator "onnx.LayerNormalization"(%20, %6, %7) {qpipe.names = ["norm_out"]} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[32],f32>, !torch.vtensor<[32],f32>) -> !torch.vtensor<[?,32],f32>  loc("norm")
    %22 = torch.operator "onnx.Gemm"(%21, %10, %11) {qpipe.names = ["y"], qpipe.skip = "the recipe leaves it alone"} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[32,32],f32>, !torch.vtensor<[32],f32>) -> !torch.vtensor<[?,32],f32>  loc("dense")
    return %22 : !torch.vtensor<[?,32],f32>
  }
}
