<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>org.springframework.boot</groupId>
    <artifactId>spring-boot-starter-parent</artifactId>
    <version>3.5.16</version>
    <relativePath/>
  </parent>
  <groupId>kerolox</groupId>
  <artifactId>spring-shop</artifactId>
  <version>0</version>
  <description>A Spring Boot application on the stock RocketMQ starter, and black-box tests through it.</description>

  <properties>
    <!-- Receives all that a run writes: reports and logs. -->
    <output>${project.build.directory}/runs/default</output>
  </properties>

  <!-- The client asks for these by a range, which would make Maven consult a snapshot repository. -->
  <dependencyManagement>
    <dependencies>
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
        <artifactId>maven-checkstyle-plugin</artifactId>
        <version>3.6.0</version>
        <configuration>
          <configLocation>${project.basedir}/../java/checkstyle.xml</configLocation>
          <includeTestSourceDirectory>true</includeTestSourceDirectory>
        </configuration>
        <executions>
          <execution>
            <phase>validate</phase>
            <goals>
              <goal>check</goal>
            </goals>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <configuration>
          <proc>none</proc>
          <compilerArgs>
            <arg>-Xlint:all</arg>
            <arg>-Werror</arg>
          </compilerArgs>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <configuration>
          <!-- The client logs under user.home. A run is too short to repay the C2 compiler. -->
          <argLine>"-Duser.home=${output}" -XX:TieredStopAtLevel=1 -Xmx1g</argLine>
          <failIfNoTests>true</failIfNoTests>
          <reportsDirectory>${output}/reports</reportsDirectory>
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
