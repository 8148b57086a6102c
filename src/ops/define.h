// Defines an operator: its description and its two C functions.
//
//   TREADLE_OPERATOR(scale, 3, CheckScale,
//                    INPUT(x), OUTPUT(out).Like("x").MayBe("x"), REAL(factor));
//
// The number counts the members at the operator's first release, and stays when
// members are added. A tensor is a required float one unless it says otherwise.
#ifndef TREADLE_OPS_DEFINE_H_
#define TREADLE_OPS_DEFINE_H_

#include <cinttypes>
#include <cstddef>
#include <tuple>

#include "core/check.h"
#include "core/operator.h"

#define TREADLE_MEMBER(member, field_type, written)            \
  (::treadle::Field{.info = {.name = #member,                  \
                             .offset = offsetof(Args, member), \
                             .type = (field_type),             \
                             .is_written = (written)}})
#define INPUT(member) TREADLE_MEMBER(member, TREADLE_FIELD_TENSOR, 0)
#define OUTPUT(member) TREADLE_MEMBER(member, TREADLE_FIELD_TENSOR, 1)
#define INPUTS(member) TREADLE_MEMBER(member, TREADLE_FIELD_TENSOR_LIST, 0)
#define OUTPUTS(member) TREADLE_MEMBER(member, TREADLE_FIELD_TENSOR_LIST, 1)
#define LENGTH(member) TREADLE_MEMBER(member, TREADLE_FIELD_LIST_LENGTH, 0)
#define REAL(member) TREADLE_MEMBER(member, TREADLE_FIELD_REAL, 0)
#define INTEGER(member) TREADLE_MEMBER(member, TREADLE_FIELD_INTEGER, 0)
#define FLAG(member) TREADLE_MEMBER(member, TREADLE_FIELD_FLAG, 0)

// For use in namespace treadle. The description is never destroyed, since a
// call may still be running when the process exits.
#define TREADLE_OPERATOR(op, first_members, check, ...)                      \
  static const treadle_operator* const op##_operator = [] {                  \
    using Args = treadle_##op##_args;                                        \
    static_assert(                                                           \
        sizeof(Args) ==                                                      \
            8 * (1 +                                                         \
                 std::tuple_size_v<decltype(std::make_tuple(__VA_ARGS__))>), \
        "every member must be described");                                   \
    return new treadle_operator(                                             \
        #op, 8 * (1 + (first_members)),                                      \
        [](Checker& checker, const void* args) {                             \
          return check(checker, *static_cast<const Args*>(args));            \
        },                                                                   \
        {__VA_ARGS__});                                                      \
  }();                                                                       \
  extern "C" TREADLE_API treadle_status treadle_##op(                        \
      const treadle_context* context, const treadle_##op##_args* args) {     \
    return treadle_call(op##_operator, context, args);                       \
  }                                                                          \
  extern "C" TREADLE_API treadle_status treadle_##op##_workspace_size(       \
      const treadle_context* context, const treadle_##op##_args* args,       \
      size_t* size) {                                                        \
    return treadle_workspace_size(op##_operator, context, args, size);       \
  }                                                                          \
  static_assert(true)

#endif  // TREADLE_OPS_DEFINE_H_
