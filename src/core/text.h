// Small helpers for parsing and for messages.
#ifndef TREADLE_CORE_TEXT_H_
#define TREADLE_CORE_TEXT_H_

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace treadle {

// In lower case and without white space, whatever the locale.
inline std::string Normalized(const char* text) {
  std::string result;
  for (; text != nullptr && *text != '\0'; ++text) {
    const char c = *text;
    if (c == ' ' || (c >= '\t' && c <= '\r')) continue;
    result += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return result;
}

// Empty pieces are kept.
inline std::vector<std::string> Split(std::string_view text, char separator) {
  std::vector<std::string> pieces(1);
  for (const char c : text) {
    if (c == separator) {
      pieces.emplace_back();
    } else {
      pieces.back() += c;
    }
  }
  return pieces;
}

inline std::string Join(const std::vector<std::string>& pieces,
                        std::string_view separator = ", ") {
  std::string text;
  for (const std::string& piece : pieces) {
    if (&piece != pieces.data()) text += separator;
    text += piece;
  }
  return text;
}

inline bool Contains(const std::vector<std::string>& list,
                     std::string_view item) {
  return std::find(list.begin(), list.end(), item) != list.end();
}

inline void AddOnce(std::vector<std::string>& list, const std::string& item) {
  if (!Contains(list, item)) list.push_back(item);
}

}  // namespace treadle

#endif  // TREADLE_CORE_TEXT_H_
