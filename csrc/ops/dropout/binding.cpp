#include "binding/entry.h"
#include "ops/dropout/entries.h"

namespace hopkern::binding {

HOPKERN_OPERATOR(dropout) {
  const DropoutArgs args{.x = in.tensor("x"),
                         .seed = in.tensor("seed"),
                         .stream = in.integer("stream"),
                         .probability = in.real("probability"),
                         .out = call.output("out")};
  call.run(args.x.device, dropout, args);
}

}  // namespace hopkern::binding
