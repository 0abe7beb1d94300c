#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace isoloss::commands {

// Keeps a trial run from the user's files and trackers. conformance/shield/shield.cpp does its part inside the run.
class Shield {
 public:
  // The run may write freely below `scratch`. `folder` is a new one there, for the copies and notes.
  Shield(std::filesystem::path scratch, std::filesystem::path folder);
  Shield(const Shield&) = delete;
  Shield& operator=(const Shield&) = delete;
  // Removes what the run has made elsewhere. It must have ended.
  ~Shield();

  std::map<std::string, std::string> variables() const;

 private:
  std::filesystem::path scratch_;
  std::filesystem::path folder_;
};

}  // namespace isoloss::commands
