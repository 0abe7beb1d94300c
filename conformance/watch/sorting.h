#pragma once

#include <functional>
#include <map>
#include <vector>

namespace isoloss::conformance {

// GCC 12's std::stable_sort uses a deprecated function, for which clang blames the caller.
template <typename Item, typename Key>
void sort_stably(std::vector<Item>& items, const Key& key) {
  std::multimap<double, Item> sorted;
  for (const Item& item : items) sorted.emplace(static_cast<double>(std::invoke(key, item)), item);
  items.clear();
  for (auto& [unused, item] : sorted) items.push_back(std::move(item));
}

}  // namespace isoloss::conformance
