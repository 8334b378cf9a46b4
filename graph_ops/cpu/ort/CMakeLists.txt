add_library(mhc_onnx_ops MODULE custom_op.cc library.cc node.cc operators.cc shapes.cc ../torch/calls.cc)
target_link_libraries(mhc_onnx_ops PRIVATE mhc_kernels)

# Hidden visibility alone would still export the standard library's templates.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(mhc_onnx_ops PRIVATE "LINKER:--version-script=${exports}" "LINKER:-z,nodelete")
set_target_properties(mhc_onnx_ops PROPERTIES LINK_DEPENDS ${exports})

install(TARGETS mhc_onnx_ops LIBRARY DESTINATION mhc_graph_ops/runtime)
