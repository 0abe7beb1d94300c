add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

# isoloss_library(NAME [SHARED] SOURCES...) defines isoloss::NAME from sources in the current folder.
#
# The folder's headers are included as "isoloss/<folder>/...", through a link that only this target and those that link
# it can see. So an include that crosses the layering of docs/architecture.md does not compile.
function(isoloss_library name)
  cmake_parse_arguments(arg "SHARED" "" "" ${ARGN})
  if(arg_SHARED)
    add_library(isoloss_${name} SHARED ${arg_UNPARSED_ARGUMENTS})
  else()
    add_library(isoloss_${name} STATIC ${arg_UNPARSED_ARGUMENTS})
  endif()
  add_library(isoloss::${name} ALIAS isoloss_${name})

  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  set(root ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${root}/isoloss)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/isoloss/${folder} SYMBOLIC)
  target_include_directories(isoloss_${name} PUBLIC $<BUILD_INTERFACE:${root}>)
endfunction()
