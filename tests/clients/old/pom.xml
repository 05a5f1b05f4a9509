<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>kerolox</groupId>
    <artifactId>java-tests</artifactId>
    <version>0</version>
    <relativePath>../../java/pom.xml</relativePath>
  </parent>
  <artifactId>old-client-tests</artifactId>
  <description>Black-box tests of Kerolox through old RocketMQ Java clients, on their default settings.</description>

  <properties>
    <repository>${project.basedir}/../../..</repository>
    <rocketmq.version>4.4.0</rocketmq.version>
    <await.seconds>90</await.seconds>
    <!-- These clients' Netty predates Java's modules, and uses their internals. -->
    <jvm.options>-Xmx512m --add-opens=java.base/java.nio=ALL-UNNAMED --add-opens=java.base/sun.nio.ch=ALL-UNNAMED</jvm.options>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-client</artifactId>
      <version>${rocketmq.version}</version>
      <scope>test</scope>
      <exclusions>
        <!-- Only TLS needs it, and some releases name it in a way that Maven cannot resolve. -->
        <exclusion>
          <groupId>io.netty</groupId>
          <artifactId>netty-tcnative-boringssl-static</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
  </dependencies>

  <build>
    <directory>${project.basedir}/target/${rocketmq.version}</directory>
    <plugins>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <configuration>
          <!-- The other fixtures need a newer client. -->
          <testIncludes>
            <testInclude>kerolox/old/*</testInclude>
            <testInclude>kerolox/fixture/Await.java</testInclude>
            <testInclude>kerolox/fixture/Timers.java</testInclude>
            <testInclude>kerolox/fixture/Messages.java</testInclude>
          </testIncludes>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <configuration>
          <systemPropertyVariables>
            <!-- The tests mostly wait for the clients' timers, so they all run at once. -->
            <junit.jupiter.execution.parallel.enabled>true</junit.jupiter.execution.parallel.enabled>
            <junit.jupiter.execution.parallel.mode.default>concurrent</junit.jupiter.execution.parallel.mode.default>
            <junit.jupiter.execution.parallel.config.dynamic.factor>8</junit.jupiter.execution.parallel.config.dynamic.factor>
          </systemPropertyVariables>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
