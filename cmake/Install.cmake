# Installs the library, its headers and the package for find_package(hopkern). In a wheel, the
# prefix is the Python package's folder.

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)  # where _runtime/library.py looks, also on systems that prefer lib64
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS hopkern EXPORT hopkern INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
if(NOT SKBUILD)  # a wheel has them in its metadata
  install(FILES LICENSE NOTICE TYPE DOC)
endif()

# The library's dependencies are private, so its one target is the whole package.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/hopkern)
install(EXPORT hopkern NAMESPACE hopkern:: FILE hopkernConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(hopkernConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/hopkernConfigVersion.cmake DESTINATION ${package_dir})
