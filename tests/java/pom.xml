<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>kerolox</groupId>
  <artifactId>java-tests</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <description>
    The parent of every Java suite. A suite compiles the fixtures in src/ along with its own tests, against its
    own version of the RocketMQ client. README.md describes them.
  </description>

  <properties>
    <!-- Each suite sets `repository` to the root of the repository. -->
    <rocketmq.version>5.5.0</rocketmq.version>
    <junit.version>5.11.4</junit.version>
    <!-- How long `Await` waits, and how often it checks. -->
    <await.seconds>30</await.seconds>
    <await.poll.millis>25</await.poll.millis>
    <jvm.options>-Xmx1g</jvm.options>
    <!-- Receives all that a run writes: reports, logs, broker data and broadcast offsets. -->
    <output>${project.build.directory}/runs/default</output>
    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>${junit.version}</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.awaitility</groupId>
      <artifactId>awaitility</artifactId>
      <version>4.2.2</version>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <!-- Comes before Checkstyle, which then lints the fixtures too. -->
      <plugin>
        <groupId>org.codehaus.mojo</groupId>
        <artifactId>build-helper-maven-plugin</artifactId>
        <version>3.6.0</version>
        <executions>
          <execution>
            <phase>validate</phase>
            <goals>
              <goal>add-test-source</goal>
            </goals>
            <configuration>
              <sources>${repository}/tests/java/src</sources>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-checkstyle-plugin</artifactId>
        <version>3.6.0</version>
        <configuration>
          <configLocation>${repository}/tests/java/checkstyle.xml</configLocation>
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
          <!-- The clients log under user.home. A run is too short to gain from the C2 compiler. -->
          <argLine>"-Duser.home=${output}" -XX:TieredStopAtLevel=1 ${jvm.options}</argLine>
          <failIfNoTests>true</failIfNoTests>
          <reportsDirectory>${output}/reports</reportsDirectory>
          <systemPropertyVariables>
            <run.dir>${output}</run.dir>
            <project.root>${repository}</project.root>
            <client.version>${rocketmq.version}</client.version>
            <await.seconds>${await.seconds}</await.seconds>
            <await.poll.millis>${await.poll.millis}</await.poll.millis>
            <rocketmq.client.localOffsetStoreDir>${output}/offsets</rocketmq.client.localOffsetStoreDir>
            <rmq.logback.configurationFile>rmq.client.logback.xml</rmq.logback.configurationFile>
          </systemPropertyVariables>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
