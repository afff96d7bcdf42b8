// The residual add of a convolutional block, with the biases that its convolutions have left out.
#include "groupnorm/tiles.cuh"

namespace normkern {
namespace {

struct AddWithBiases {
  static constexpr bool kSums = false;
  static constexpr int kResidentBlocks = kIsSm12x ? 2 : 3;
  Planes other, out;
  Operand other_bias;

  template <class Share>
  NORMKERN_DEVICE void run(Share& share, const GroupNormArgs& args) const {
    const auto bias = share.addend(args.input_bias), of_other = share.addend(other_bias);
    share.each_batch([&] {
      const auto inputs = share.load(args.input), others = share.load(other);
#pragma unroll
      for (int i = 0; i < Share::kBatch; ++i) {
        share.store(out, i, (inputs.at[i] + bias) + (others.at[i] + of_other));
      }
    });
  }
};

}  // namespace

void add_with_biases(const GroupNormArgs& args, const Planes& other, const Operand& other_bias,
                     const Planes& out, Stream stream) {
  Pass<AddWithBiases>(args, {other, out}).run({other, out, other_bias}, stream);
}

}  // namespace normkern
