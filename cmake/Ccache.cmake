find_program(ISOLOSS_CCACHE ccache)
if(ISOLOSS_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Relative paths let a second checkout reuse the first one's objects; the sloppiness is what ccache requires of
  # builds with precompiled headers.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${ISOLOSS_CCACHE})
endif()
