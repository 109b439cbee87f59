module attributes {qpipe.format = 1 : i64, qpipe.signature = "{\22inputs\22: [{\22name\22: \22image\22, \22dtype\22: \22float32\22, \22shape\22: [\22batch\22, 3, 6, 6], \22bounds\22: null}, {\22name\22: \22ids\22, \22dtype\22: \22int64\22, \22shape\22: [\22batch\22], \22bounds\22: null}], \22outputs\22: [{\22name\22: \22y\22, \22dtype\22: \22float32\22, \22shape\22: [\22batch\22, 32], \22bounds\22: null}]}", qpipe.source = "69ffe2ef03d5a017ae5a7c3cc36ac912f1a728d2ece74ec5bce2176bf9b66481", qpipe.source_bytes = 7785 : i64, qpipe.weights = "weights 1 4256b25971d46c467ff553b142b2b1fa84ab1f07d64eff795aa1191321b75d26"} {
  func.func @main(%arg0: !torch.vtensor<[?,3,6,6],f32> loc("image"), %arg1: !torch.vtensor<[?],si64> loc("ids")) -> !torch.vtensor<[?,32],f32> attributes {torch.onnx_meta.opset_version = 20 : si64} {
    %0 = "qpipe.weight"() {key = "c0", qpipe.names = ["c0"]} : () -> !torch.vtensor<[8,3,3,3],f32> loc("c0")
    %1 = torch.operator "onnx.Constant"() {qpipe.names = ["c1"], torch.onnx.value = dense<[-0.00360567984, -0.280599058, -0.433808386, 1.53301835, -0.0386725292, -1.00833035, -0.324300289, 0.339019865]> : tensor<8xf32>} : () -> !torch.vtensor<[8],f32>  loc("c1")
    %2 = "qpipe.weight"() {key = "c2", qpipe.names = ["c2"]} : () -> !torch.vtensor<[12,32],f32> loc("c2")
    %3 = "qpipe.weight"() {key = "c3", qpipe.names = ["c3"]} : () -> !torch.vtensor<[32],f32> loc("c3")
    %4 = "qpipe.weight"() {key = "c4", qpipe.names = ["c4"]} : () -> !torch.vtensor<[32],f32> loc("c4")
    %5 = "qpipe.weight"() {key = "c5", qpipe.names = ["c5"]} : () -> !torch.vtensor<[32,32],f32> loc("c5")
    %6 = "qpipe.weight"() {key = "c6", qpipe.names = ["c6"]} : () -> !torch.vtensor<[32],f32> loc("c6")
    %7 = torch.operator "onnx.Conv"(%arg0, %0, %1) {qpipe.names = ["conv_out"]} : (!torch.vtensor<[?,3,6,6],f32>, !torch.vtensor<[8,3,3,3],f32>, !torch.vtensor<[8],f32>) -> !torch.vtensor<[?,8,4,4],f32>  loc("conv")
    %8 = torch.operator "onnx.Relu"(%7) {qpipe.names = ["relu1_out"]} : (!torch.vtensor<[?,8,4,4],f32>) -> !torch.vtensor<[?,8,4,4],f32>  loc("relu1")
    %9 = torch.operator "onnx.MaxPool"(%8) {qpipe.names = ["pool_out"], torch.onnx.kernel_shape = [2 : si64, 2 : si64], torch.onnx.strides = [2 : si64, 2 : si64]} : (!torch.vtensor<[?,8,4,4],f32>) -> !torch.vtensor<[?,8,2,2],f32>  loc("pool")
    %10 = torch.operator "onnx.Flatten"(%9) {qpipe.names = ["flatten3_out"]} : (!torch.vtensor<[?,8,2,2],f32>) -> !torch.vtensor<[?,32],f32>  loc("flatten3")
    %11 = torch.operator "onnx.Gather"(%2, %arg1) {qpipe.names = ["embed_out"]} : (!torch.vtensor<[12,32],f32>, !torch.vtensor<[?],si64>) -> !torch.vtensor<[?,32],f32>  loc("embed")
    %12 = torch.operator "onnx.Add"(%10, %11) {qpipe.names = ["add5_out"]} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[?,32],f32>) -> !torch.vtensor<[?,32],f32>  loc("add5")
    %13 = torch.operator "onnx.LayerNormalization"(%12, %3, %4) {qpipe.names = ["norm_out"]} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[32],f32>, !torch.vtensor<[32],f32>) -> !torch.vtensor<[?,32],f32>  loc("norm")
    %14 = torch.operator "onnx.Gemm"(%13, %5, %6) {qpipe.names = ["y"]} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[32,32],f32>, !torch.vtensor<[32],f32>) -> !torch.vtensor<[?,32],f32>  loc("dense")
    return %14 : !torch.vtensor<[?,32],f32>
  }
}
