<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>kerolox</groupId>
    <artifactId>java-tests</artifactId>
    <version>0</version>
    <relativePath>../../java/pom.xml</relativePath>
  </parent>
  <artifactId>stock-client-tests</artifactId>
  <description>Black-box tests of Kerolox through the stock RocketMQ Java client.</description>

  <properties>
    <repository>${project.basedir}/../../..</repository>
    <!-- The header encoding that clients send: JSON, or ROCKETMQ for binary. -->
    <headers>JSON</headers>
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
  </dependencies>

  <build>
    <directory>${project.basedir}/target/${rocketmq.version}</directory>
    <plugins>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <configuration>
          <!-- The cluster fixtures need a 5.x client. -->
          <testExcludes>
            <testExclude>kerolox/fixture/cluster/*</testExclude>
          </testExcludes>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <configuration>
          <systemPropertyVariables>
            <rocketmq.serialize.type>${headers}</rocketmq.serialize.type>
          </systemPropertyVariables>
        </configuration>
      </plugin>
    </plugins>
  </build>

  <profiles>
    <profile>
      <id>short-timers</id>
      <activation>
        <property>
          <name>default.timers</name>
          <value>!true</value>
        </property>
      </activation>
      <build>
        <plugins>
          <plugin>
            <artifactId>maven-surefire-plugin</artifactId>
            <configuration>
              <systemPropertyVariables>
                <!-- The timers that a client takes only from the JVM. `Clients` shortens the others. -->
                <rocketmq.client.rebalance.waitInterval>500</rocketmq.client.rebalance.waitInterval>
                <rocketmq.client.rebalance.minInterval>100</rocketmq.client.rebalance.minInterval>
                <rocketmq.client.rebalance.lockInterval>500</rocketmq.client.rebalance.lockInterval>
              </systemPropertyVariables>
            </configuration>
          </plugin>
        </plugins>
      </build>
    </profile>
  </profiles>
</project>
