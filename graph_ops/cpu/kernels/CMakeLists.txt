add_library(mhc_kernels STATIC backward.cc dispatch.cc kernels.cc packed_phi.cc token_queue.cc isa/portable.cc)
target_include_directories(mhc_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/..)
# A multiply-add that the compiler fused in one tile shape and not in another would make bits depend on the batch.
target_compile_options(mhc_kernels PRIVATE -ffp-contract=off -fno-math-errno)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(mhc_kernels PRIVATE isa/avx2.cc isa/avx512.cc)
  set_source_files_properties(isa/avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(isa/avx512.cc PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(mhc_kernels PRIVATE isa/neon.cc)
endif()
