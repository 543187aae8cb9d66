<?xml version="1.0"?>
<package format="3">
  <name>tenon</name>
  <version>0.1.0</version>
  <description>Deformable, sparse and octree convolution and exact pairwise distances, on CUDA and the CPU</description>
  <!-- The format requires an address; the project has none. -->
  <maintainer email="tenon@example.invalid">The Tenon project</maintainer>
  <license file="LICENSE-MIT">MIT</license>
  <license file="LICENSE-APACHE">Apache-2.0</license>
  <buildtool_depend>cmake</buildtool_depend>
  <buildtool_depend>cargo</buildtool_depend>
  <export>
    <build_type>cmake</build_type>
  </export>
</package>
