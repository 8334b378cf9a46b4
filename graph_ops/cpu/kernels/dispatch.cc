// Chooses an instruction set for this CPU.
#include <cstdlib>
#include <stdexcept>

#include "instruction_set.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace mhc {
namespace {

#if defined(__x86_64__)
bool HasF16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

std::vector<const InstructionSet*> DetectSets() {
  std::vector<const InstructionSet*> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && HasF16c();
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&kAvx512);
  }
  if (has_avx2) sets.push_back(&kAvx2);
#elif defined(__aarch64__)
  sets.push_back(&kNeon);
#endif
  sets.push_back(&kPortable);
  return sets;
}

const std::vector<const InstructionSet*>& Sets() {
  static const std::vector<const InstructionSet*> sets = DetectSets();
  return sets;
}

}  // namespace

bool HasFastBFloat16([[maybe_unused]] const InstructionSet& set) {
#if defined(__x86_64__)
  // Only on AMD have the instructions been measured to beat their float32 and integer equivalents.
  return &set == &kAvx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

Kernels Kernels::Default() {
  const char* forced = std::getenv("MHC_ONNX_ISA");
  return forced && *forced ? Named(forced) : Kernels(*Sets().front());
}

Kernels Kernels::Named(const std::string& name) {
  std::string choices;
  for (const InstructionSet* set : Sets()) {
    if (name == set->name) return Kernels(*set);
    choices += (choices.empty() ? "" : ", ") + std::string(set->name);
  }
  throw std::invalid_argument("MHC_ONNX_ISA is '" + name +
                              "', which is not an instruction set of this CPU; unset it, or choose from " + choices +
                              ".");
}

std::vector<std::string> Kernels::Available() {
  std::vector<std::string> names;
  for (const InstructionSet* set : Sets()) names.emplace_back(set->name);
  return names;
}

const char* Kernels::name() const { return set_->name; }

}  // namespace mhc
