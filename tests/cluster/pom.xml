<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>kerolox</groupId>
  <artifactId>cluster-tests</artifactId>
  <version>0</version>
  <description>Failover, handover and migration of real processes, under the stock Java client.</description>

  <properties>
    <rocketmq.version>5.5.0</rocketmq.version>
    <!-- Receives all that a run writes: reports, logs, broker data and broadcast offsets. -->
    <output>${project.build.directory}/runs/default</output>
    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-client</artifactId>
      <version>${rocketmq.version}</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-tools</artifactId>
      <version>${rocketmq.version}</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>5.11.4</version>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-checkstyle-plugin</artifactId>
        <version>3.6.0</version>
        <configuration>
          <configLocation>${project.basedir}/../clients/java/checkstyle.xml</configLocation>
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
        <artifactId>maven-resources-plugin</artifactId>
        <version>3.3.1</version>
      </plugin>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.13.0</version>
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
        <version>3.5.2</version>
        <configuration>
          <!-- The client logs under user.home. A run is too short to repay the C2 compiler. -->
          <argLine>"-Duser.home=${output}" -XX:TieredStopAtLevel=1 -Xmx1g</argLine>
          <failIfNoTests>true</failIfNoTests>
          <reportsDirectory>${output}/reports</reportsDirectory>
          <systemPropertyVariables>
            <run.dir>${output}</run.dir>
            <project.root>${project.basedir}/../..</project.root>
            <rocketmq.client.rebalance.waitInterval>500</rocketmq.client.rebalance.waitInterval>
            <rocketmq.client.localOffsetStoreDir>${output}/offsets</rocketmq.client.localOffsetStoreDir>
            <rmq.logback.configurationFile>rmq.client.logback.xml</rmq.logback.configurationFile>
          </systemPropertyVariables>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
