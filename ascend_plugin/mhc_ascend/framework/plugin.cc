// Tells GE's ONNX parser which of the vendor's operators each ai.mhc node is.
//
// GE wires ports by position, and their names have changed between releases, so none is named here. Only the
// const char* and AscendString overloads of GE are called: they are the same under either C++ ABI.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "attributes.h"
#include "graph/operator.h"
#include "register/register.h"

namespace {

// The defaults of ai.mhc version 1.
constexpr int64_t kStreams = 4;
constexpr int64_t kIterations = 20;
constexpr float kEpsilon = 1e-6f;

struct Ports {
  size_t inputs;
  size_t outputs;
};

// The parser overlooks a missing input, and up to CANN 9.1.0 drops a surplus one.
void RequireNodePorts(const ge::Operator& node, Ports ports) {
  std::vector<ge::AscendString> inputs, outputs;
  node.GetAttr("input", inputs);
  node.GetAttr("output", outputs);
  const auto is_omitted = [](const ge::AscendString& name) { return *name.GetString() == '\0'; };
  if (inputs.size() != ports.inputs || outputs.size() != ports.outputs ||
      std::any_of(inputs.begin(), inputs.end(), is_omitted)) {
    throw std::runtime_error("it needs exactly " + std::to_string(ports.inputs) + " inputs and " +
                             std::to_string(ports.outputs) + " outputs");
  }
}

// Each operator has four required inputs. An optional fifth is not counted until it is connected.
void RequirePrototype(const ge::Operator& op, size_t outputs) {
  if (op.GetInputsSize() == 4 && op.GetOutputsSize() == outputs) return;
  throw std::runtime_error("the installed operator has " + std::to_string(op.GetInputsSize()) + " inputs and " +
                           std::to_string(op.GetOutputsSize()) + " outputs, where this plugin knows 4 and " +
                           std::to_string(outputs) + ". Upgrade CANN's operator package, or mhc-onnx");
}

template <typename Value>
bool Declares(const ge::Operator& op, const char* name) {
  Value preset{};
  return op.GetAttr(name, preset) == ge::GRAPH_SUCCESS;
}

// SetAttr takes any name and type, and the kernel would then run with its default.
template <typename Value>
void Set(ge::Operator& op, const char* name, Value value) {
  if (!Declares<Value>(op, name)) {
    throw std::runtime_error(std::string("the installed operator has no attribute ") + name +
                             " of the known type. Upgrade CANN's operator package, or mhc-onnx");
  }
  op.SetAttr(name, value);
}

void SetEpsilons(mhc::Attributes& attributes, ge::Operator& op) {
  for (const char* name : {"hc_eps", "norm_eps"}) Set(op, name, attributes.TakeEpsilon(name).value_or(kEpsilon));
}

void MapPreSinkhorn(mhc::Attributes& attributes, ge::Operator& op) {
  RequirePrototype(op, 8);
  Set(op, "hc_mult", attributes.TakeCount("hc_mult").value_or(kStreams));
  Set(op, "num_iters", attributes.TakeCount("num_iters").value_or(kIterations));
  SetEpsilons(attributes, op);
  // The vendor's default, true, writes 829 more floats per token. Only an ATC copy has these two, on request.
  Set(op, "need_backward", attributes.TakeFlag("need_backward").value_or(false));
  if (const auto hf32 = attributes.TakeFlag("enable_hf32")) Set(op, "enable_hf32", *hf32);
}

void MapPreSinkhornPremix(mhc::Attributes& attributes, ge::Operator& op) {
  // An optional input cannot be seen from here, but premix came in the same revision as enable_hf32.
  if (!Declares<bool>(op, "enable_hf32")) {
    throw std::runtime_error("the installed MhcPreSinkhorn has no premix input. Upgrade CANN's operator package");
  }
  MapPreSinkhorn(attributes, op);
}

// Stands in for MhcPre, for which GE has no prototype. The fifth and sixth outputs are filled only for training.
void MapPreSinkhornTraining(mhc::Attributes& attributes, ge::Operator& op) {
  MapPreSinkhorn(attributes, op);
  Set(op, "need_backward", true);
}

void MapPost(mhc::Attributes&, ge::Operator& op) { RequirePrototype(op, 1); }

using Mapping = void (*)(mhc::Attributes&, ge::Operator&);

domi::ParseParamByOpFunc Callback(Ports ports, Mapping map) {
  return [ports, map](const ge::Operator& node, ge::Operator& op) -> domi::Status {
    try {
      RequireNodePorts(node, ports);
      ge::AscendString json("");
      node.GetAttr("attribute", json);  // fails when there are none
      mhc::Attributes attributes(json.GetString());
      map(attributes, op);
      attributes.RequireAllTaken();
      return domi::SUCCESS;
    } catch (const std::exception& error) {
      // GE reports only that the callback failed.
      ge::AscendString name("");
      node.GetName(name);
      std::fprintf(stderr, "mhc-onnx plugin: node '%s': %s.\n", name.GetString(), error.what());
      return domi::FAILED;
    }
  };
}

// The ai.onnx keys serve models whose domains were stripped to get past E16005, as with the vendor's own plugins.
std::vector<ge::AscendString> Keys(const std::string& op_type, const std::string& domain = "ai.mhc") {
  std::vector<ge::AscendString> keys{ge::AscendString((domain + "::1::" + op_type).c_str())};
  for (int opset = 11; opset <= 18; ++opset) {
    keys.emplace_back(("ai.onnx::" + std::to_string(opset) + "::" + op_type).c_str());
  }
  return keys;
}

}  // namespace

namespace domi {

REGISTER_CUSTOM_OP("MhcPreSinkhorn")
    .FrameworkType(ONNX)
    .OriginOpType(Keys("MhcPreSinkhorn"))
    .ParseParamsByOperatorFn(Callback({4, 3}, MapPreSinkhorn))
    .ImplyType(ImplyType::TVM);

REGISTER_CUSTOM_OP("MhcPreSinkhorn")
    .FrameworkType(ONNX)
    .OriginOpType(Keys("MhcPreSinkhornPremix"))
    .ParseParamsByOperatorFn(Callback({5, 4}, MapPreSinkhornPremix))
    .ImplyType(ImplyType::TVM);

REGISTER_CUSTOM_OP("MhcPreSinkhorn")
    .FrameworkType(ONNX)
    .OriginOpType(Keys("MhcPreSinkhornTraining", "ai.mhc.atc"))
    .ParseParamsByOperatorFn(Callback({4, 6}, MapPreSinkhornTraining))
    .ImplyType(ImplyType::TVM);

REGISTER_CUSTOM_OP("MhcPost")
    .FrameworkType(ONNX)
    .OriginOpType(Keys("MhcPost"))
    .ParseParamsByOperatorFn(Callback({4, 1}, MapPost))
    .ImplyType(ImplyType::TVM);

}  // namespace domi
