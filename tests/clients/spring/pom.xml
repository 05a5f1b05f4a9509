<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>kerolox</groupId>
    <artifactId>java-tests</artifactId>
    <version>0</version>
    <relativePath>../../java/pom.xml</relativePath>
  </parent>
  <artifactId>spring-shop</artifactId>
  <description>A Spring Boot application on the stock RocketMQ starter, and black-box tests through it.</description>

  <properties>
    <repository>${project.basedir}/../../..</repository>
    <!-- The version that this Spring Boot comes with. -->
    <junit.version>5.12.2</junit.version>
    <await.seconds>75</await.seconds>
    <await.poll.millis>100</await.poll.millis>
  </properties>

  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.springframework.boot</groupId>
        <artifactId>spring-boot-dependencies</artifactId>
        <version>3.5.16</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
      <!-- The client asks for these by a range, which would make Maven consult a snapshot repository. -->
      <dependency>
        <groupId>io.grpc</groupId>
        <artifactId>grpc-api</artifactId>
        <version>1.53.0</version>
      </dependency>
      <dependency>
        <groupId>io.grpc</groupId>
        <artifactId>grpc-core</artifactId>
        <version>1.53.0</version>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-spring-boot-starter</artifactId>
      <version>2.3.6</version>
    </dependency>
    <dependency>
      <groupId>org.springframework.boot</groupId>
      <artifactId>spring-boot-starter-test</artifactId>
      <scope>test</scope>
      <exclusions>
        <!-- Nothing is mocked, and Spring would spend seconds on attaching Mockito's agent. -->
        <exclusion>
          <groupId>org.mockito</groupId>
          <artifactId>*</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <configuration>
          <parameters>true</parameters>
          <!-- The other fixtures need rocketmq-tools, which an application does not have. -->
          <testIncludes>
            <testInclude>kerolox/shop/*</testInclude>
            <testInclude>kerolox/fixture/Await.java</testInclude>
            <testInclude>kerolox/fixture/Timers.java</testInclude>
            <testInclude>kerolox/fixture/Names.java</testInclude>
          </testIncludes>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <configuration>
          <systemPropertyVariables>
            <logging.file.name>${output}/logs/shop.log</logging.file.name>
            <logging.threshold.console>ERROR</logging.threshold.console>
            <rocketmq.client.rebalance.waitInterval>1000</rocketmq.client.rebalance.waitInterval>
          </systemPropertyVariables>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
