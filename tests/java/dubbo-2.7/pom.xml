<?xml version="1.0" encoding="UTF-8"?>
<!-- An older release for the consumer to run on. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>ebbgate</groupId>
    <artifactId>fixtures</artifactId>
    <version>0</version>
  </parent>
  <artifactId>dubbo-2.7</artifactId>
  <packaging>pom</packaging>

  <properties>
    <dubbo.version>2.7.23</dubbo.version>
  </properties>
</project>
