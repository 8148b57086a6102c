// Finds CANN's libraries at run time, so that their absence breaks nothing.
#ifndef TREADLE_BACKENDS_ASCEND_LIBRARY_H_
#define TREADLE_BACKENDS_ASCEND_LIBRARY_H_

#include <string>

namespace treadle::ascend {

// A shared library that stays loaded.
class Library {
 public:
  // Takes the copy that the process has already loaded, or else looks beside
  // this module, in $ASCEND_HOME_PATH/lib64 and on the linker's path.
  explicit Library(const std::string& file_name);

  // Empty if the library has loaded and every Bind has succeeded.
  const std::string& error() const { return error_; }

  // Null if neither the library nor one that it depends on has the symbol.
  void* Find(const char* symbol) const;

  template <typename Function>
  void Bind(const char* symbol, Function** function) {
    *function = reinterpret_cast<Function*>(Find(symbol));
    if (*function == nullptr && error_.empty()) {
      error_ = file_name_ + " has no " + symbol;
    }
  }

 private:
  std::string file_name_;
  std::string error_;
  void* handle_ = nullptr;
};

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_LIBRARY_H_
