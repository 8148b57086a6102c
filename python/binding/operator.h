// The Python type Operator, which calls any operator by its struct's members.
#ifndef TREADLE_BINDING_OPERATOR_H_
#define TREADLE_BINDING_OPERATOR_H_

#include "binding/errors.h"

namespace treadle::python {

// Adds Operator, Explained and set_explaining.
void BindOperator(nb::module_& module);

}  // namespace treadle::python

#endif  // TREADLE_BINDING_OPERATOR_H_
