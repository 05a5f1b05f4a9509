<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>kerolox</groupId>
    <artifactId>java-tests</artifactId>
    <version>0</version>
    <relativePath>../java/pom.xml</relativePath>
  </parent>
  <artifactId>cluster-tests</artifactId>
  <description>Failover, handover and migration of real processes, under the stock Java client.</description>

  <properties>
    <repository>${project.basedir}/../..</repository>
    <await.seconds>60</await.seconds>
    <!-- Many checks here start a process. -->
    <await.poll.millis>200</await.poll.millis>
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
    <plugins>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <configuration>
          <systemPropertyVariables>
            <rocketmq.client.rebalance.waitInterval>500</rocketmq.client.rebalance.waitInterval>
          </systemPropertyVariables>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
