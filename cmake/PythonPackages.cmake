# Sets <module>_DIR to the folder of a Python package that carries headers, unless it is set.
function(find_python_package module distribution)
  if(EXISTS "${${module}_DIR}")
    return()
  endif()
  find_package(Python COMPONENTS Interpreter REQUIRED)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${module}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT folder)
    message(FATAL_ERROR "The build needs headers: ${Python_EXECUTABLE} -m pip install ${distribution}")
  endif()
  set(${module}_DIR ${folder} PARENT_SCOPE)
endfunction()
